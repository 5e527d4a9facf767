"""Translate over gRPC with only the stock stubs (`pip install tensorflow-serving-api`).

    python serving/grpc_client.py --server 127.0.0.1:8500 --model ende "A dog runs."

It works with `keras-transformer serve` and with TensorFlow Serving. Copy it into your own application.
"""

import argparse
import sys

import grpc
from tensorflow.core.framework.types_pb2 import DT_STRING
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub


def translate(stub: PredictionServiceStub, model: str, texts: list[str], timeout: float) -> list[str]:
    request = PredictRequest()
    request.model_spec.name = model
    request.model_spec.signature_name = "serving_default"
    tensor = request.inputs["text"]
    tensor.dtype = DT_STRING
    tensor.tensor_shape.dim.add(size=len(texts))
    tensor.string_val.extend(text.encode() for text in texts)

    response = stub.Predict(request, timeout=timeout)
    return [value.decode() for value in response.outputs["translation"].string_val]


def main() -> None:
    parser = argparse.ArgumentParser(description="Translate with a served model, one line for each text.")
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--server", default="127.0.0.1:8500", help="HOST:PORT (default: %(default)s)")
    parser.add_argument("--model", default="ende", help="the served model's name (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=60, help="in seconds (default: %(default)s)")
    arguments = parser.parse_args()

    with grpc.insecure_channel(arguments.server) as channel:
        stub = PredictionServiceStub(channel)
        try:
            translations = translate(stub, arguments.model, arguments.texts, arguments.timeout)
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
    print(*translations, sep="\n")


if __name__ == "__main__":
    main()
