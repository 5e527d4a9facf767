# TensorFlow Serving with an exported model built in. From the repository's root:
#   docker build -f serving/Dockerfile --build-arg BASE_PATH=models/ende -t ende .
#   docker run --rm --init -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 ende
# We have never built or run this image: see docs/deployment.md.
FROM tensorflow/serving:2.20.0

# The folder that `keras-transformer export` wrote to, inside the build context.
ARG BASE_PATH=models/ende
COPY --chown=65534:65534 ${BASE_PATH} /models/ende
COPY serving/*.config /etc/tensorflow-serving/
USER 65534:65534

# gRPC and REST. The image's entry point opens both, and appends CMD to its own flags.
# batching.config explains the numbers of threads.
EXPOSE 8500 8501
CMD ["--model_config_file=/etc/tensorflow-serving/models.config", \
     "--allow_version_labels_for_unavailable_models=true", \
     "--enable_batching=true", \
     "--batching_parameters_file=/etc/tensorflow-serving/batching.config", \
     "--grpc_max_threads=2048", \
     "--rest_api_num_threads=512", \
     "--monitoring_config_file=/etc/tensorflow-serving/monitoring.config"]
