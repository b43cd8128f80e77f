#include "lib/plan/quantisation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "lib/base/strings.h"
#include "lib/json/field.h"
#include "lib/plan/config_fields.h"

namespace kvkeep::plan {
namespace {

using Reach = ModulePatterns::Reach;

constexpr int64_t kMaxTileSide = 1 << 24;

std::string Word(const Field& field) { return ToLower(Trim(field.String(64).value_or(""))); }

bool Mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

Field Either(const Field& first, const Field& second) { return first.present() ? first : second; }

// Looking up each key would take quadratic time, and there may be one for every matrix.
template <typename Visit>
void ForEachMember(const Field& object, const Visit& visit) {
  if (object.Object() == nullptr) return;
  for (const auto& member : object.json()->items()) {
    const Field value(member.value(), "It");
    visit(member.key(), value);
    if (const Status read = value.status(); !read) {
      std::string_view cause = read.error().message;
      cause.remove_suffix(1);  // Its full stop.
      object.Reject(fmt::format("has a bad entry {:?}: {}", member.key().substr(0, 100), cause));
      return;
    }
  }
}

// A group of 0 or -1 is all of an output's weights.
int64_t GroupOf(const Field& size, int64_t otherwise) {
  return std::max<int64_t>(size.Integer(-1, kMaxTileSide).value_or(otherwise), 0);
}

WeightFormat Grouped(std::string name, double bits, double scale_bits, int64_t group) {
  return {std::move(name), bits, scale_bits, 1, group};
}

// A group has a 16-bit scale, and a zero point of `zero_bits`.
WeightFormat IntFormat(double bits, int64_t group, double zero_bits) {
  return Grouped(fmt::format("INT{:g}", bits), bits, 16 + zero_bits, group);
}

// Both kinds have a scale of one byte: NVFP4 for 16 weights, and the MX types for 32.
WeightFormat Microscaled(double bits, int64_t group) {
  return Grouped(fmt::format("{}FP{:g}", group == 32 ? "MX" : "NV", bits), bits, 8, group);
}

// With no block, the matrix has one scale.
WeightFormat Tiled(WeightFormat format, const Field& block) {
  const std::vector<Field> sides = block.Items(2);
  if (sides.size() == 1) block.Reject("must have two sides");
  format.tile_outputs = sides.empty() ? 0 : GroupOf(sides.front(), 0);
  format.tile_inputs = sides.empty() ? 0 : GroupOf(sides.back(), 0);
  return format;
}

WeightFormat ModelOptFormat(const Field& settings) {
  const std::string algorithm = Word(settings["quant_algo"].Required());
  const Field group = settings["group_size"];
  if (Mentions(algorithm, "nvfp4")) return Grouped("NVFP4", 4, 8, GroupOf(group, 16));
  if (Mentions(algorithm, "mxfp4")) return Microscaled(4, 32);
  if (Mentions(algorithm, "mxfp8")) return Microscaled(8, 32);
  if (algorithm.starts_with("w4") || algorithm.starts_with("int4")) {
    return IntFormat(4, GroupOf(group, 128), settings["has_zero_point"].Bool() == true ? 16 : 0);
  }
  if (Mentions(algorithm, "fp8_pb")) return {"FP8", 8, 32, 128, 128};
  if (Mentions(algorithm, "fp8")) return {"FP8", 8, 32, Mentions(algorithm, "channel") ? 1 : 0};
  if (algorithm.starts_with("w8") || algorithm.starts_with("int8")) {
    return IntFormat(8, GroupOf(group, 0), 0);
  }
  settings["quant_algo"].Reject(fmt::format("is {:?}, which is not known", algorithm));
  return {};
}

// The `weights` of a group of compressed-tensors.
WeightFormat GroupFormat(const Field& weights) {
  const double bits = weights["num_bits"].Required().Integer(1, 16).value_or(16);
  const int64_t group = GroupOf(weights["group_size"], 0);
  const bool is_float = Word(weights["type"]) == "float";
  if (is_float && group > 0 && (bits < 8 || group == 32)) return Microscaled(bits, group);
  WeightFormat format = IntFormat(bits, group, weights["symmetric"].Bool() == false ? bits : 0);
  if (is_float) format.name = fmt::format("FP{:g}", bits);
  // Reordered inputs each need the index of their group.
  if (weights["actorder"].Equals(R"("group")")) format.input_bits = 32;
  const bool has_rows = group > 0 || Word(weights["strategy"]) == "channel";
  return has_rows ? format : Tiled(format, weights["block_structure"]);
}

WeightFormat QuarkFormat(const Field& weight) {
  if (!weight.present()) return {};
  const std::string type = Word(weight["dtype"].Required());
  const size_t digit = type.find_first_of("23468");
  if (digit == std::string::npos || Mentions(type, "16") || Mentions(type, "32")) {
    weight["dtype"].Reject(fmt::format("is {:?}, which is not known", type));
    return {};
  }
  const double bits = type[digit] - '0';
  const int64_t group = GroupOf(weight["group_size"], 0);
  if (!type.starts_with("fp")) return IntFormat(bits, group, bits);
  if (group > 0) return Microscaled(bits, group);
  return {"FP8", bits, 32, Word(weight["qscheme"]) == "per_channel" ? 1 : 0};
}

// Wherever a config.json has them. Absent if it has none.
std::optional<Field> SettingsOf(const Json& config) {
  const Field top(config, "The config");
  const Field nested(ConfigFields(config).section(), "The config");
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    for (const Field& field : {top[key], nested[key]}) {
      if (field.present() && !field.Equals("{}")) return field;
    }
  }
  return std::nullopt;
}

// ModelOpt's own file has them one level down.
Field Unwrapped(const Field& settings) { return Either(settings["quantization"], settings); }

// Turns any method's settings into patterns and formats. A fault is left in `settings`.
class QuantisationReader {
 public:
  QuantisationReader(const Field& settings, bool has_fp4_experts)
      : settings_(Unwrapped(settings)),
        method_(Word(settings_["quant_method"])),
        has_fp4_experts_(has_fp4_experts) {}

  Result<Quantisation> Read() && {
    result_.schemes.emplace_back();
    if (Has("quant_algo") || Has("kv_cache_quant_algo") || method_.starts_with("modelopt")) {
      ReadModelOpt();
    } else if (Has("config_groups") || method_.starts_with("compressed")) {
      ReadCompressedTensors();
    } else {
      Leave({"modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules",
             "llm_int8_skip_modules"});
      ReadOtherMethod();
    }
    return settings_.status().map([&] { return std::move(result_); });
  }

 private:
  bool Has(const char* key) const { return settings_[key].present(); }
  bool IsSet(const char* key) const { return settings_[key].Bool() == true; }
  QuantisationScheme& scheme() { return result_.schemes.back(); }

  // With no format, the modules are left alone. The first pattern to name a module wins, so
  // exclusions are assigned first.
  void Assign(std::string_view pattern, std::optional<WeightFormat> format,
              Reach reach = Reach::kSubtree) {
    scheme().patterns.Add(pattern, reach);
    scheme().formats.push_back(std::move(format));
  }

  // The modules in these lists are not quantised.
  void Leave(std::initializer_list<const char*> lists, Reach reach = Reach::kSubtree) {
    for (const char* list : lists) {
      for (const Field& item : settings_[list].Items(SIZE_MAX)) {
        Assign(item.String().value_or(""), std::nullopt, reach);
      }
    }
  }

  // Every method leaves the embeddings and the head alone, unless it says otherwise.
  void AssignLinears(const WeightFormat& format) {
    scheme().by_role.emplace(MatrixRole::kLinear, format);
    scheme().by_role.emplace(MatrixRole::kExpert, format);
  }

  void ReadModelOpt() {
    Leave({"exclude_modules", "ignore"});
    const bool is_uniform = Has("quant_algo") && Word(settings_["quant_algo"]) != "mixed_precision";
    if (Has("quantized_layers")) {
      ForEachMember(settings_["quantized_layers"], [&](const std::string& name, const Field& own) {
        Assign(name, ModelOptFormat(own));
      });
    } else if (is_uniform) {
      if (scheme().formats.empty()) {
        result_.notes.emplace_back(
            "The quantisation lists no excluded modules, so all but the embeddings, the head and "
            "routers are counted as quantised. If others are not, the weights are larger.");
      }
      AssignLinears(ModelOptFormat(settings_));
    } else if (Has("quant_algo") || !Has("kv_cache_quant_algo")) {
      ReadGroups(Reach::kSubtree);
    }
    // ModelOpt was run on an FP8 checkpoint, so what it left alone is still FP8.
    if (method_ == "fp8") {
      result_.schemes.emplace_back();
      Leave({"modules_to_not_convert", "ignored_layers"});
      ReadFp8();
    }
  }

  void ReadCompressedTensors() {
    Leave({"ignore"}, Reach::kModule);
    const std::string sparsity = Word(settings_["sparsity_config"]["format"]);
    if (!sparsity.empty() && sparsity != "dense") {
      result_.notes.emplace_back("Sparse matrices are counted in full.");
    }
    // Only the KV is quantised, or the weights are only sparse.
    if (!Has("config_groups") && (Has("kv_cache_scheme") || Has("sparsity_config"))) return;
    ReadGroups(Reach::kModule);
    // The head is a Linear like any other here.
    const auto linear = scheme().by_role.find(MatrixRole::kLinear);
    if (linear != scheme().by_role.end()) {
      scheme().by_role.emplace(MatrixRole::kHead, linear->second);
    }
  }

  void ReadGroups(Reach reach) {
    // A target that is a name wins over one that is a regular expression, whatever their groups.
    std::vector<std::pair<std::string, WeightFormat>> regexes;
    ForEachMember(settings_["config_groups"].Required(), [&](const auto&, const Field& group) {
      if (!group["weights"].present()) return;
      const WeightFormat format = GroupFormat(group["weights"]);
      if (!group["targets"].present()) AssignLinears(format);
      for (const Field& item : group["targets"].Items(SIZE_MAX)) {
        const std::string target = item.String().value_or("");
        if (target == "Linear") {
          AssignLinears(format);
        } else if (target == "Embedding") {
          scheme().by_role.emplace(MatrixRole::kEmbedding, format);
        } else if (target.starts_with("re:")) {
          regexes.emplace_back(target, format);
        } else {
          Assign(target, format, reach);
        }
      }
    });
    for (const auto& [target, format] : regexes) Assign(target, format);
  }

  void ReadOtherMethod() {
    if (method_ == "mxfp8") {
      AssignLinears(Microscaled(8, 32));
    } else if (method_ == "fbgemm_fp8") {
      AssignLinears(Grouped("FP8", 8, 32, 0));
    } else if (method_ == "fp8" || method_.ends_with("_fp8")) {
      ReadFp8();
    } else if (method_.ends_with("mxfp4")) {
      scheme().by_role.emplace(MatrixRole::kExpert, Microscaled(4, 32));
    } else if (IsSet("load_in_8bit")) {
      AssignLinears(Grouped("INT8", 8, 32, 0));
    } else if (IsSet("load_in_4bit")) {
      // Quantised in turn, the scales take a byte each, and 256 of them share a scale.
      const double scale_bits = IsSet("bnb_4bit_use_double_quant") ? 8 + 32.0 / 256 : 32;
      const bool is_normal = Word(settings_["bnb_4bit_quant_type"]) == "nf4";
      AssignLinears(Grouped(is_normal ? "NF4" : "FP4", 4, scale_bits, 64));
    } else if (method_ == "quark") {
      ForEachMember(settings_["layer_quant_config"],
                    [&](const std::string& name, const Field& own) {
                      Assign(name, QuarkFormat(own["weight"]));
                    });
      AssignLinears(QuarkFormat(settings_["global_quant_config"].Required()["weight"]));
    } else if (Has("bits") || Has("w_bit")) {
      ReadGroupwise();
    } else {
      settings_.Reject(fmt::format("has the quant_method {:?}, which is not known", method_),
                       ErrorCode::kUnsupported);
    }
  }

  void ReadFp8() {
    if (has_fp4_experts_ || Word(settings_["expert_dtype"]) == "fp4" ||
        Word(settings_["store_dtype"]) == "mxfp4") {
      scheme().by_role.emplace(MatrixRole::kExpert, Microscaled(4, 32));
    }
    AssignLinears(Tiled({"FP8", 8, 32}, settings_["weight_block_size"]));
  }

  // What `own` does not say is as in the common settings. Absent if it is not quantised.
  std::optional<WeightFormat> GroupwiseFormat(const Field& own, bool is_gptq, bool is_mlx) const {
    const auto setting = [&](const char* key) { return Either(own[key], settings_[key]); };
    const double bits = Either(setting("bits"), setting("w_bit")).Number(1, 32).value_or(16);
    if (bits >= 16) return std::nullopt;
    const int64_t group = GroupOf(Either(setting("group_size"), setting("q_group_size")), 128);
    const std::string type = Word(Either(setting("data_type"), setting("mode")));
    if (type.starts_with("mx") || type.starts_with("nv")) return Microscaled(bits, group);
    WeightFormat format = IntFormat(bits, group, is_mlx ? 16 : bits);
    format.input_bits = is_gptq ? 32 : 0;
    return format;
  }

  // AWQ, GPTQ and their like. The files that they write beside a config may name no method.
  void ReadGroupwise() {
    const bool is_gptq = Mentions(method_, "gptq") || (method_.empty() && Has("desc_act"));
    const bool is_mlx = method_.empty() && !is_gptq && !Has("w_bit") && !Has("zero_point");
    if (!is_gptq && !method_.empty() && !Mentions(method_, "awq") && !Mentions(method_, "round")) {
      result_.notes.push_back(fmt::format(
          "The quant_method {:?} is not known, so its bits and groups are counted as AWQ's.",
          method_));
    }
    const auto format_of = [&](const Field& own) { return GroupwiseFormat(own, is_gptq, is_mlx); };
    ForEachMember(settings_["dynamic"], [&](std::string_view rule, const Field& own) {
      const bool skips = rule.starts_with("-:");
      if (skips || rule.starts_with("+:")) rule.remove_prefix(2);
      Assign(fmt::format("re:{}", rule), skips ? std::nullopt : format_of(own));
    });
    // MLX has each module's own settings among the common ones.
    ForEachMember(is_mlx ? settings_ : settings_["extra_config"],
                  [&](const std::string& name, const Field& own) {
                    if (own.is_object()) Assign(name, format_of(own));
                    if (own.Equals("false")) Assign(name, std::nullopt);
                  });
    if (const auto format = format_of(settings_)) AssignGroupwise(*format, is_mlx);
  }

  void AssignGroupwise(const WeightFormat& format, bool includes_embeddings) {
    const Field chosen = settings_["modules_in_block_to_quantize"];
    for (const Field& step : chosen.Items(SIZE_MAX)) {
      for (const Field& item : step.is_array() ? step.Items(SIZE_MAX) : std::vector{step}) {
        Assign(item.String().value_or(""), format);
      }
    }
    if (!chosen.present()) AssignLinears(format);
    if (includes_embeddings || IsSet("lm_head"))
      scheme().by_role.emplace(MatrixRole::kHead, format);
    if (includes_embeddings) scheme().by_role.emplace(MatrixRole::kEmbedding, format);
  }

  const Field settings_;
  const std::string method_;
  const bool has_fp4_experts_;
  Quantisation result_;
};

std::string KvTypeIn(const Field& settings) {
  const Field scheme = Either(settings["kv_cache_scheme"], settings["kv_cache_quant_algo"]);
  if (!scheme.is_object()) return Word(scheme) == "none" ? "" : Word(scheme);
  return fmt::format("{}{}", Word(scheme["type"]) == "int" ? "int" : "fp",
                     scheme["num_bits"].Integer(1, 16).value_or(8));
}

}  // namespace

double WeightFormat::Bytes(double outputs, double inputs) const {
  const auto tiles = [](double size, int64_t side) {
    return side > 0 ? std::ceil(size / static_cast<double>(side)) : 1;
  };
  return (outputs * inputs * bits + inputs * input_bits +
          tiles(outputs, tile_outputs) * tiles(inputs, tile_inputs) * tile_bits) /
         8;
}

Result<Quantisation> ReadQuantisation(const Json& config, const Json& side_file) {
  // DeepSeek-V4 says this outside its settings.
  const bool has_fp4_experts = Word(ConfigFields(config)["expert_dtype"]) == "fp4";
  const std::optional<Field> settings = SettingsOf(config);
  Result<Quantisation> own =
      settings ? QuantisationReader(*settings, has_fp4_experts).Read() : Quantisation();
  if (side_file.is_null() || (settings && own)) return own;
  return QuantisationReader(Field(side_file, "The file beside the config"), has_fp4_experts).Read();
}

bool IsQuantised(const Json& config, const Json& side_file) {
  return SettingsOf(config).has_value() || !side_file.is_null();
}

std::string StatedKvType(const Json& config, const Json& side_file) {
  const std::optional<Field> settings = SettingsOf(config);
  const std::string type = settings ? KvTypeIn(Unwrapped(*settings)) : "";
  return type.empty() ? KvTypeIn(Unwrapped(Field(side_file))) : type;
}

}  // namespace kvkeep::plan
