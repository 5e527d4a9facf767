# TensorFlow Serving with an exported model built in. From the repository's root:
#   docker build -f serving/Dockerfile --build-arg BASE_PATH=models/ende -t ende .
#   docker run --rm -p 127.0.0.1:8500:8500 ende
# We have never built or run this image: see docs/serving.md.
FROM tensorflow/serving:2.20.0

# The folder that `keras-transformer export` wrote to, inside the build context.
ARG BASE_PATH=models/ende
COPY ${BASE_PATH} /models/ende
COPY serving/models.config /etc/tensorflow-serving/models.config

# gRPC and REST. The image's entry point opens both, and appends CMD to its own flags.
EXPOSE 8500 8501
CMD ["--model_config_file=/etc/tensorflow-serving/models.config"]
