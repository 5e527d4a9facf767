"""The ops that an export may use."""

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

# Core ops, all older than TF Serving 2.20, and the ops of tensorflow-text that it links. A new op belongs
# here only once that is known to be true of it too.
ALLOWED = """
Add AddV2 All Any AsString Assert AssignVariableOp BatchMatMulV2 BiasAdd Bitcast BroadcastTo Cast ConcatV2
Const Cos Cumsum DenseBincount DeviceIndex DisableCopyOnRead EditDistance Equal Erfc Exp ExpandDims Fill
FloorDiv FloorMod GatherNd GatherV2 Greater GreaterEqual HashTableV2 Identity IdentityN If Less LessEqual Log
LogSoftmax LogicalAnd LogicalNot LogicalOr LookupTableFindV2 LookupTableImportV2 MatMul Max Maximum Mean
MergeV2Checkpoints Min Minimum Mul Neg NoOp NormalizeUTF8 NotEqual OneHot OnesLike Pack Pad PadV2
PartitionedCall Placeholder Pow Prod RaggedGather RaggedRange RaggedTensorToTensor Range ReadVariableOp
RealDiv ReduceJoin Relu Reshape RestoreV2 Rsqrt SaveV2 Select SelectV2 SentencepieceOp SentencepieceTokenizeOp
SentencepieceTokenizeWithOffsetsOp Shape ShardedFilename Sigmoid Sin Size Softmax Split SplitV Square Squeeze
StatefulPartitionedCall StatelessIf StatelessWhile StaticRegexFullMatch StaticRegexReplace StridedSlice
StringJoin StringLength StringSplitV2 StringToHashBucketFast StringToNumber StringUpper Sub Substr Sum
TensorScatterUpdate Tile TopKV2 Transpose UnicodeTranscode Unique Unpack UnsortedSegmentJoin
UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum VarHandleOp Where While ZerosLike
"""
# What only a Bert uses.
ALLOWED += """
ArgMax Assert Erfc HashTableV2 If LookupTableFindV2 LookupTableImportV2 PlaceholderWithDefault
RegexSplitWithOffsets StringLower Tanh WordpieceTokenizeWithOffsets
"""
# What only byte-level BPE uses.
ALLOWED += "DecodeRaw UnicodeEncode"
# What only `sample` without a seed uses.
ALLOWED += " RandomUniformInt"


def forbidden_ops(version):
    graph = SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return {"XLA" if node.attr["_XlaMustCompile"].b else node.op for node in nodes} - set(ALLOWED.split())
