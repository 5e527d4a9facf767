# TensorFlow Serving on the exports in ../models. From the repository's root:
#   docker compose -f serving/compose.yaml up
# We have never run it: see docs/deployment.md.
services:
  serving:
    image: tensorflow/serving:2.20.0
    init: true  # without it, the image ignores SIGTERM
    restart: unless-stopped
    command:
      - --model_config_file=/etc/tensorflow-serving/models.config
      - --model_config_file_poll_wait_seconds=10
      - --allow_version_labels_for_unavailable_models=true
      - --enable_batching=true
      - --batching_parameters_file=/etc/tensorflow-serving/batching.config
      - --grpc_max_threads=2048  # batching.config explains these two
      - --rest_api_num_threads=512
      - --monitoring_config_file=/etc/tensorflow-serving/monitoring.config
    ports:  # on loopback, as there is no authentication
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ${MODELS:-../models}:/models:ro
      - .:/etc/tensorflow-serving:ro  # the folder: a mounted file goes stale when an editor replaces it
    healthcheck:  # The port opens once the model is warm. The image has bash, but no curl.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8500"]
      interval: 10s
      start_period: 5m
