#include "lib/plan/config_fields.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {
namespace {

// The name itself, and then what other families call the same thing.
std::vector<std::string_view> NamesOf(std::string_view key) {
  static const std::multimap<std::string_view, std::string_view> kAliases = {
      {"num_hidden_layers", "n_layer"},
      {"num_hidden_layers", "n_layers"},
      {"num_hidden_layers", "num_layers"},
      {"num_attention_heads", "n_head"},
      {"num_attention_heads", "n_heads"},
      {"num_key_value_heads", "num_kv_heads"},
      {"num_key_value_heads", "n_head_kv"},
      {"num_key_value_heads", "n_kv_heads"},
      {"num_key_value_heads", "num_attention_groups"},
      {"swa_num_attention_heads", "num_sliding_attention_heads"},
      {"hidden_size", "n_embd"},
      {"hidden_size", "n_embed"},
      {"hidden_size", "d_model"},
      {"head_dim", "attention_head_dim"},
      {"head_dim", "kv_channels"},
      {"max_position_embeddings", "n_positions"},
      {"max_position_embeddings", "max_seq_len"},
      {"max_position_embeddings", "seq_length"},
      {"max_position_embeddings", "model_max_length"},
      {"intermediate_size", "n_inner"},
      {"intermediate_size", "ffn_dim"},
      {"intermediate_size", "ffn_hidden_size"},
      {"num_local_experts", "num_experts"},
      {"num_local_experts", "n_routed_experts"},
      {"num_local_experts", "moe_num_experts"},
      {"num_experts_per_tok", "experts_per_token"},
      {"num_experts_per_tok", "num_experts_per_token"},
      {"num_experts_per_tok", "top_k_experts"},
      {"num_experts_per_tok", "moe_top_k"},
      {"n_shared_experts", "num_shared_experts"},
      {"intermediate_size_mlp", "dense_intermediate_size"},
      {"moe_intermediate_size", "expert_intermediate_size"},
      {"moe_latent_size", "routed_expert_hidden_size"},
      {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"},
      {"shared_expert_intermediate_size", "shared_intermediate_size"},
      {"shared_expert_intermediate_size", "share_expert_dim"},
      {"num_nextn_predict_layers", "mtp_num_hidden_layers"},
      {"num_nextn_predict_layers", "num_mtp_modules"},
      {"dtype", "torch_dtype"},
      {"decoder_sparse_step", "interleave_moe_layer_step"},
      {"layer_types", "layers_block_type"},
      {"sliding_window_pattern", "_sliding_window_pattern"},
      {"mamba_d_state", "ssm_state_size"},
      {"mamba_d_conv", "conv_kernel"},
      {"mamba_n_groups", "n_groups"},
      {"rope_scaling", "rope_parameters"}};
  std::vector<std::string_view> names = {key};
  for (auto [alias, end] = kAliases.equal_range(key); alias != end; ++alias) {
    names.push_back(alias->second);
  }
  return names;
}

}  // namespace

ConfigFields::ConfigFields(const Json& document)
    : document_(&document), section_(&document), root_(document, "The config"), fields_(root_) {
  std::string model_type = root_["model_type"].String(256).value_or("");
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!fields_[name].present()) continue;
    section_ = &section_->at(name);
    fields_ = fields_[name];
    model_type = fields_["model_type"].String(256).value_or(model_type);
  }
  model_type_ = ToLower(Trim(model_type));
  family_ = FindFamily(model_type_);
  std::string members(family_ != nullptr ? family_->defaults : "");
  if (family_ != nullptr && is_nested() && !family_->nested_defaults.empty()) {
    members += fmt::format("{}{}", members.empty() ? "" : ",", family_->nested_defaults);
  }
  defaults_ = std::make_shared<Json>(ParseJson("{" + members + "}").value());
}

Field ConfigFields::operator[](std::string_view key) {
  bool is_null = false;
  for (const std::string_view name : NamesOf(key)) {
    if (Field field = fields_[name]; field.present()) return field;
    is_null = is_null || section_->contains(name);
  }
  if (is_null || !defaults_->contains(key)) return fields_[key];
  defaults_used_.insert(fmt::format("{} = {}", key, ToText(defaults_->at(key))));
  return Field(*defaults_)[key];
}

std::set<int64_t> ConfigFields::LayerIndices(std::string_view key) {
  const Field list = (*this)[key];
  std::set<int64_t> indices;
  for (size_t i = 0, count = list.ArraySize(kMaxLayers); i < count; ++i) {
    indices.insert(list[i].Required().Integer(0, kMaxLayers).value_or(0));
  }
  return indices;
}

Field ConfigFields::OfLayer(std::string_view key, int64_t layer) {
  Field list = (*this)[key].Required();
  if (std::cmp_less(layer, list.ArraySize())) return list[layer].Required();
  list.Reject("is shorter than num_hidden_layers");
  return list;
}

std::vector<std::string> ConfigFields::KeysInUse() const {
  std::vector<std::string> keys;
  if (!section_->is_object()) return keys;
  for (const auto& [key, value] : section_->items()) {
    if (!value.empty() && value != false && value != 0) keys.push_back(key);
  }
  return keys;
}

}  // namespace kvkeep::plan
