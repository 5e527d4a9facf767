// Loads, warms up and runs a SavedModel as TF Serving does, on the same C++ library, with no Python.
//
//     loader [--tensorflow_...=VALUE]... VERSION_FOLDER
//
// It must lie in the folder that holds the wheels of TensorFlow and its text ops. loader.py talks to it:
//
//     standard input    "TIMEOUT_MS SIZE\n" and a PredictRequest, any number of times. 0 is no timeout.
//     standard output   "STATUS_CODE SIZE\n" and a PredictResponse, or the error's text. The first answers
//                       the load, and has TensorFlow's version in place of a response.
//
// It exits with 1 if the load fails, or if its input ends before every signature has answered a request.
// The files named below are TF Serving's, under tensorflow_serving/, at the tag 2.20.0.

#include <iostream>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/unknown_field_set.h"
#include "tensorflow/c/c_api.h"
#include "tensorflow/cc/saved_model/constants.h"
#include "tensorflow/cc/saved_model/loader.h"
#include "tensorflow/cc/saved_model/util.h"
#include "tensorflow/core/lib/io/record_reader.h"
#include "tensorflow/core/platform/path.h"
#include "tensorflow/core/util/command_line_flags.h"

namespace tensorflow {
// The header that declares this one includes MLIR's, which take long to compile.
void DisableXlaCompilation();
}  // namespace tensorflow

namespace {

namespace tf = tensorflow;
using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

constexpr int kMostWarmUpRecords = 1000;

// The libraries of tensorflow-text's `ops_lib`, which model_servers/BUILD links into the server.
constexpr const char* kTextLibraries[] = {
    "metrics/_text_similarity_metric_ops",
    "ops/_boise_offset_converter",
    "ops/_byte_splitter",
    "ops/_constrained_sequence_op",
    "ops/_fast_bert_normalizer",
    "ops/_fast_sentencepiece_tokenizer",
    "ops/_fast_wordpiece_tokenizer",
    "ops/_mst_ops",
    "ops/_ngrams_op",
    "ops/_normalize_ops",
    "ops/_phrase_tokenizer",
    "ops/_regex_split_ops",
    "ops/_sentence_breaking_ops",
    "ops/_sentencepiece_tokenizer",
    "ops/_split_merge_from_logits_tokenizer",
    "ops/_split_merge_tokenizer",
    "ops/_state_based_sentence_breaker_op",
    "ops/_trimmer_ops",
    "ops/_unicode_script_tokenizer",
    "ops/_utf8_binarize_op",
    "ops/_whitespace_tokenizer",
    "ops/_whitespace_tokenizer_v2",
    "ops/_wordpiece_tokenizer",
};

// The wheel has no classes for TF Serving's messages, so their fields are read and written by number.
enum Field {
  kPredictLog = 6,            // of PredictionLog
  kRequest = 1,               // of PredictLog
  kModelSpec = 1,             // of PredictRequest
  kInputs = 2,                // of PredictRequest
  kSignatureName = 3,         // of ModelSpec
  kOutputs = 1,               // of PredictResponse
  kKey = 1,                   // of an entry in a map
  kValue = 2,                 // of an entry in a map
  kSessionOverrides = 1,      // of SavedModelConfig
  kDisableMetaOptimizer = 3,  // of SessionOverrides
};

// A serialized message. Any method that finds it malformed sets `*status`.
class Message {
 public:
  Message(absl::string_view bytes, absl::Status* status) : status_(status) {
    if (!fields_.ParseFromArray(bytes.data(), bytes.size())) {
      status->Update(absl::InvalidArgumentError("A message does not parse."));
    }
  }

  std::vector<std::string> All(Field number) const {
    std::vector<std::string> values;
    for (int i = 0; i < fields_.field_count(); ++i) {
      const UnknownField& field = fields_.field(i);
      if (field.number() == number && field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
        values.emplace_back(field.length_delimited());
      }
    }
    return values;
  }

  std::string Bytes(Field number) const {
    const std::vector<std::string> values = All(number);
    return values.empty() ? "" : values.back();
  }

  Message Part(Field number) const { return Message(Bytes(number), status_); }

  bool IsTrue(Field number) const {
    for (int i = 0; i < fields_.field_count(); ++i) {
      const UnknownField& field = fields_.field(i);
      if (field.number() == number && field.type() == UnknownField::TYPE_VARINT) return field.varint();
    }
    return false;
  }

 private:
  UnknownFieldSet fields_;
  absl::Status* status_;
};

struct Request {
  std::string signature;
  google::protobuf::Map<std::string, tf::TensorProto> inputs;
};

absl::Status ParseRequest(absl::string_view bytes, Request* request) {
  absl::Status status;
  const Message message(bytes, &status);
  request->signature = message.Part(kModelSpec).Bytes(kSignatureName);
  if (request->signature.empty()) request->signature = "serving_default";
  for (const std::string& input : message.All(kInputs)) {
    const Message entry(input, &status);
    if (!request->inputs[entry.Bytes(kKey)].ParseFromString(entry.Bytes(kValue))) {
      return absl::InvalidArgumentError(absl::StrCat("The input ", entry.Bytes(kKey), " does not parse."));
    }
  }
  return status;
}

// As servables/tensorflow/predict_util.cc, for a request with no `output_filter`.
absl::Status Predict(const tf::SavedModelBundle& bundle, const Request& request, int64_t timeout_ms,
                     std::string* response) {
  const auto found = bundle.GetSignatures().find(request.signature);
  if (found == bundle.GetSignatures().end()) {
    return absl::FailedPreconditionError(absl::StrCat("There is no signature ", request.signature, "."));
  }
  const tf::SignatureDef& signature = found->second;
  std::vector<std::pair<std::string, tf::Tensor>> feeds;
  TF_RETURN_IF_ERROR(tf::saved_model::GetInputValues(signature, request.inputs, feeds));

  std::vector<std::string> keys, fetches;
  for (const auto& [key, info] : signature.outputs()) {
    keys.push_back(key);
    fetches.push_back(info.name());
  }
  tf::RunOptions options;
  options.set_timeout_in_ms(timeout_ms);
  tf::RunMetadata metadata;
  std::vector<tf::Tensor> outputs;
  TF_RETURN_IF_ERROR(bundle.session->Run(options, feeds, fetches, {}, &outputs, &metadata, {}));

  UnknownFieldSet entries;
  for (size_t i = 0; i < outputs.size(); ++i) {
    tf::TensorProto tensor;
    outputs[i].AsProtoField(&tensor);
    UnknownFieldSet entry;
    entry.AddLengthDelimited(kKey, keys[i]);
    entry.AddLengthDelimited(kValue, tensor.SerializeAsString());
    entry.SerializeToString(entries.AddLengthDelimited(kOutputs));
  }
  entries.SerializeToString(response);
  return absl::OkStatus();
}

// As servables/tensorflow/saved_model_warmup_util.cc, but a record that is no Predict call is an error.
absl::Status WarmUp(const tf::SavedModelBundle& bundle, const std::string& folder) {
  const std::string path = tf::io::JoinPath(folder, "assets.extra/tf_serving_warmup_requests");
  if (!tf::Env::Default()->FileExists(path).ok()) return absl::OkStatus();
  std::unique_ptr<tf::RandomAccessFile> file;
  TF_RETURN_IF_ERROR(tf::Env::Default()->NewRandomAccessFile(path, &file));
  tf::io::SequentialRecordReader reader(file.get());

  for (int count = 1;; ++count) {
    tf::tstring record;
    absl::Status status = reader.ReadRecord(&record);
    if (absl::IsOutOfRange(status)) return absl::OkStatus();
    if (count > kMostWarmUpRecords) status.Update(absl::InvalidArgumentError("There are too many."));
    const std::vector<std::string> logged = Message(record, &status).Part(kPredictLog).All(kRequest);
    if (logged.empty()) status.Update(absl::UnimplementedError("It is no Predict request."));

    Request request;
    std::string response;
    if (status.ok()) status = ParseRequest(logged.back(), &request);
    if (status.ok()) status = Predict(bundle, request, /*timeout_ms=*/0, &response);
    if (!status.ok()) {
      return absl::Status(status.code(), absl::StrCat("Warm-up record ", count, ": ", status.message()));
    }
  }
}

absl::Status LoadTextOps() {
  const std::string program = tf::Env::Default()->GetExecutablePath();
  const std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)> status(TF_NewStatus(), TF_DeleteStatus);
  for (const char* name : kTextLibraries) {
    const std::string path = absl::StrCat(tf::io::Dirname(program), "/tensorflow_text/python/", name, ".so");
    TF_LoadLibrary(path.c_str(), status.get());
    if (TF_GetCode(status.get()) != TF_OK) return absl::NotFoundError(TF_Message(status.get()));
  }
  return absl::OkStatus();
}

// The server's flags that reach the session. It calls each of them --tensorflow_NAME.
struct SessionFlags {
  int64_t session_parallelism = 0;
  int64_t intra_op_parallelism = 0;
  int64_t inter_op_parallelism = 0;
  std::string session_config_file;
};

// As model_servers/server.cc, where the flags always replace the config file's numbers of threads.
absl::Status ApplyFlags(const SessionFlags& flags, tf::ConfigProto* config) {
  if (!flags.session_config_file.empty()) {
    TF_RETURN_IF_ERROR(tf::ReadTextProto(tf::Env::Default(), flags.session_config_file, config));
  }
  const bool separate = flags.intra_op_parallelism > 0 || flags.inter_op_parallelism > 0;
  config->set_intra_op_parallelism_threads(separate ? flags.intra_op_parallelism : flags.session_parallelism);
  config->set_inter_op_parallelism_threads(separate ? flags.inter_op_parallelism : flags.session_parallelism);
  return absl::OkStatus();
}

// As servables/tensorflow/saved_model_config_util.cc, for the one override that needs no custom optimiser.
absl::Status ApplyModelConfig(const std::string& folder, tf::ConfigProto* config) {
  const std::string path = tf::io::JoinPath(folder, "assets.extra/saved_model_config.pb");
  if (!tf::Env::Default()->FileExists(path).ok()) return absl::OkStatus();
  std::string bytes;
  absl::Status status = tf::ReadFileToString(tf::Env::Default(), path, &bytes);
  for (const std::string& overrides : Message(bytes, &status).All(kSessionOverrides)) {
    const bool disable = Message(overrides, &status).IsTrue(kDisableMetaOptimizer);
    config->mutable_graph_options()->mutable_rewrite_options()->set_disable_meta_optimizer(disable);
  }
  return status;
}

// As model_servers/main.cc and servables/tensorflow/saved_model_bundle_factory.cc.
absl::Status Load(const SessionFlags& flags, const std::string& folder, tf::SavedModelBundle* bundle) {
  tf::DisableXlaCompilation();
  TF_RETURN_IF_ERROR(LoadTextOps());
  tf::SessionOptions options;
  TF_RETURN_IF_ERROR(ApplyFlags(flags, &options.config));
  TF_RETURN_IF_ERROR(ApplyModelConfig(folder, &options.config));
  options.config.mutable_experimental()->mutable_session_metadata()->set_name("model");
  options.config.mutable_experimental()->mutable_session_metadata()->set_version(1);
  TF_RETURN_IF_ERROR(tf::LoadSavedModel(options, tf::RunOptions(), folder, {"serve"}, bundle));
  return WarmUp(*bundle, folder);
}

void Reply(const absl::Status& status, absl::string_view answer) {
  const absl::string_view body = status.ok() ? answer : status.message();
  std::cout << status.raw_code() << ' ' << body.size() << '\n' << body << std::flush;
}

// Answers requests until they end, and returns the signatures that never gave an answer.
std::set<std::string> Serve(const tf::SavedModelBundle& bundle) {
  std::set<std::string> untried;
  for (const auto& [name, signature] : bundle.GetSignatures()) untried.insert(name);
  untried.erase(tf::kSavedModelInitOpSignatureKey);

  int64_t timeout_ms, size;
  while (std::cin >> timeout_ms >> size) {
    std::string bytes(size, '\0'), response;
    std::cin.ignore().read(bytes.data(), size);
    Request request;
    absl::Status status = ParseRequest(bytes, &request);
    if (status.ok()) status = Predict(bundle, request, timeout_ms, &response);
    if (status.ok()) untried.erase(request.signature);
    Reply(status, response);
  }
  return untried;
}

}  // namespace

int main(int argc, char** argv) {
  SessionFlags flags;
  const std::vector<tf::Flag> known = {
      tf::Flag("tensorflow_session_parallelism", &flags.session_parallelism, "threads of both kinds"),
      tf::Flag("tensorflow_intra_op_parallelism", &flags.intra_op_parallelism, "threads within an op"),
      tf::Flag("tensorflow_inter_op_parallelism", &flags.inter_op_parallelism, "ops at a time"),
      tf::Flag("tensorflow_session_config_file", &flags.session_config_file, "a ConfigProto as text"),
  };
  if (!tf::Flags::Parse(&argc, argv, known) || argc != 2) {
    std::cerr << tf::Flags::Usage("loader [FLAG]... VERSION_FOLDER", known);
    return 2;
  }

  tf::SavedModelBundle bundle;
  const absl::Status loaded = Load(flags, argv[1], &bundle);
  Reply(loaded, TF_Version());
  if (!loaded.ok()) return 1;

  const std::set<std::string> untried = Serve(bundle);
  if (!untried.empty()) {
    std::cerr << "These signatures answered no request: " << absl::StrJoin(untried, ", ") << '\n';
    return 1;
  }
  return 0;
}
