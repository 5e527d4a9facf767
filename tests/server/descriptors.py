"""Writes protocol/tf_serving.binpb from the installed tensorflow-serving-api.

python -m tests.server.descriptors
"""

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from tensorflow_serving.apis import model_service_pb2, prediction_log_pb2, prediction_service_pb2

from tests.support import ROOT

PATH = ROOT / "keras_transformer/protocol/tf_serving.binpb"


def stock_descriptors():
    """The files of the two services and of the warm-up file's records, each after those that it imports."""
    files = {}

    def add(file):
        if file.name not in files:
            for imported in file.dependencies:
                add(imported)
            files[file.name] = FileDescriptorProto.FromString(file.serialized_pb)

    for module in (prediction_service_pb2, model_service_pb2, prediction_log_pb2):
        add(module.DESCRIPTOR)
    return FileDescriptorSet(file=files.values())


if __name__ == "__main__":
    PATH.write_bytes(stock_descriptors().SerializeToString())
