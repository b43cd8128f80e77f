#include "server/api/responses/response_format.h"

#include <fmt/format.h>

#include <chrono>
#include <ctime>
#include <string_view>
#include <utility>

#include "server/api/responses/items.h"

namespace kvkeep::responses {
namespace {

using SpanKind = ReplySpan::Kind;

// The whole id reads the conversation. "resp_" and 8 digits leave 96 random bits untold.
constexpr size_t kLoggedIdBytes = 13;

// Both are the text of an object that has members.
std::string JoinObjects(std::string_view first, std::string_view second) {
  return fmt::format("{},{}", first.substr(0, first.size() - 1), second.substr(1));
}

std::string WithMember(std::string_view object, std::string_view key, std::string_view value) {
  return JoinObjects(object, fmt::format("{{\"{}\":{}}}", key, value));
}

// All of a response but its output.
std::string Envelope(const ResponsePlan& plan, std::string_view status,
                     const Json& others = Json::object()) {
  Json members = {
      {"status", status}, {"error", nullptr}, {"incomplete_details", nullptr}, {"usage", nullptr}};
  members.update(others);
  return JoinObjects(plan.head, ToText(members));
}

// Numbers a stream's events, and holds them until they are taken.
class EventWriter {
 public:
  void Add(std::string_view type, const Json& members) { Write(type, ToText(members)); }

  void AddResponse(std::string_view type, std::string_view envelope, std::string_view output) {
    Write(type, fmt::format("{{\"response\":{}}}", WithMember(envelope, "output", output)));
  }

  // It does nothing the second time.
  void Begin(const ResponsePlan& plan) {
    if (count_ > 0) return;
    const std::string envelope = Envelope(plan, "in_progress");
    for (const char* type : {"response.created", "response.in_progress"}) {
      AddResponse(type, envelope, "[]");
    }
  }

  // Codex reads the code in the first event, and OpenAI's libraries raise an exception only for an
  // event that has an `error`. `error` is as in an ErrorResponse.
  void AddFailure(const ResponsePlan& plan, const Json& error, std::string_view output) {
    Begin(plan);
    Json cause = {{"code", error.at("code")}, {"message", error.at("message")}};
    if (cause["code"] != "context_length_exceeded") {
      cause["code"] =
          error.at("type") == "rate_limit_error" ? "rate_limit_exceeded" : "server_error";
    }
    AddResponse("response.failed", Envelope(plan, "failed", {{"error", cause}}), output);
    cause["param"] = error.at("param");
    cause["error"] = error;
    Add("error", cause);
  }

  std::string Take() { return std::exchange(text_, {}); }

 private:
  void Write(std::string_view type, std::string_view members) {
    text_ += fmt::format("event: {0}\ndata: {{\"type\":\"{0}\",\"sequence_number\":{1},{2}\n\n",
                         type, count_++, members.substr(1));
  }

  std::string text_;
  int64_t count_ = 0;
};

Json ErrorIn(const HttpResponse& failure) { return Json::parse(failure.body).at("error"); }

// A model that no grammar held may have given the one parameter another name.
std::string CustomInput(const std::string& arguments) {
  const Result<Json> object = ParseJson(arguments);
  if (!object) return arguments;
  const auto value = object->size() == 1 ? object->begin() : object->find(kCustomParameter);
  return value != object->end() && value->is_string() ? value->get<std::string>() : arguments;
}

// Makes a reply's spans into items. One is open at a time, which spans of its kind lengthen. A
// custom call has no status that could keep a client from running half of it, so it is held back
// until it is whole.
class OutputItems {
 public:
  // It borrows both. `events` is null for a reply that is not streamed.
  OutputItems(const ResponsePlan& plan, EventWriter* events) : plan_(plan), events_(events) {}

  void Add(const ReplyPart& part) {
    reasoning_tokens_ += part.reasoning_tokens;
    for (const ReplySpan& span : part.spans) AddSpan(span);
  }

  void Finish(bool cut_short) {
    if (count_ == 0 && !open_ && !cut_short) AddSpan({.kind = SpanKind::kText});
    Close(!cut_short || (open_ == SpanKind::kArguments && ParseJson(text_).has_value()));
  }

  // A JSON array of those that are closed.
  std::string closed() const { return "[" + closed_ + "]"; }
  bool has_incomplete() const { return has_incomplete_; }
  int64_t reasoning_tokens() const { return reasoning_tokens_; }

 private:
  void AddSpan(const ReplySpan& span) {
    if (span.kind == SpanKind::kRetraction) return Close(/*is_whole=*/false);
    if (span.kind != open_) Open(span);
    if (span.kind == SpanKind::kCall) return;
    text_ += span.text;
    if (!is_custom()) EmitText("delta", "delta", span.text);
  }

  void Open(const ReplySpan& span) {
    Close(/*is_whole=*/true);
    open_ = span.kind;
    if (span.kind == SpanKind::kCall) {
      open_ = SpanKind::kArguments;
      const auto known = plan_.tools.find(span.text);
      tool_ = known != plan_.tools.end() ? known->second : ClientTool{.name = span.text};
      call_id_ = RandomId("call_");
    }
    if (!is_custom()) Announce();
  }

  void Announce() {
    Json item = Item("", "in_progress");
    Json part;
    if (has_part()) part = std::exchange(item["content"], Json::array()).at(0);
    EmitItem("added", item);
    if (has_part()) Emit("content_part.added", {{"part", part}});
  }

  void Close(bool is_whole) {
    if (open_ && (is_whole || !is_custom())) {
      if (is_custom()) {
        text_ = CustomInput(text_);
        Announce();
        EmitText("delta", "delta", text_);
      }
      const Json item = Item(text_, is_whole ? "completed" : "incomplete");
      EmitText("done", has_part() ? "text" : call_key(), text_);
      if (has_part()) Emit("content_part.done", {{"part", item.at("content").at(0)}});
      EmitItem("done", item);
      closed_ += (count_++ > 0 ? "," : "") + ToText(item);
      has_incomplete_ |= !is_whole;
    }
    open_.reset();
    text_.clear();
  }

  bool has_part() const { return open_ != SpanKind::kArguments; }
  bool is_custom() const { return !has_part() && tool_.is_custom; }
  const char* call_key() const { return is_custom() ? "input" : "arguments"; }

  // The start of the open item's id, and of the types of the events that carry its text.
  std::pair<std::string_view, std::string_view> Names() const {
    if (open_ == SpanKind::kText) return {"msg", "output_text"};
    if (open_ == SpanKind::kReasoning) return {"rs", "reasoning_text"};
    if (is_custom()) return {"ctc", "custom_tool_call_input"};
    return {"fc", "function_call_arguments"};
  }

  std::string OpenId() const { return ItemId(Names().first, plan_.id, count_); }

  Json Item(const std::string& text, std::string_view status) const {
    Json item;
    if (has_part()) {
      item = open_ == SpanKind::kText ? MessageItem("assistant", text) : ReasoningItem(text);
    } else {
      item = {{"type", is_custom() ? "custom_tool_call" : "function_call"},
              {"call_id", call_id_},
              {"name", tool_.name},
              {call_key(), text}};
      if (!tool_.group.empty()) item["namespace"] = tool_.group;
    }
    item["id"] = OpenId();
    if (!is_custom()) item["status"] = status;
    return item;
  }

  void EmitItem(const std::string& step, const Json& item) {
    if (events_ == nullptr) return;
    events_->Add("response.output_item." + step, {{"output_index", count_}, {"item", item}});
  }

  void EmitText(std::string_view step, const char* key, const std::string& text) {
    Json members = {{key, text}};
    if (open_ == SpanKind::kText) members["logprobs"] = Json::array();
    if (step == "done" && !has_part() && !is_custom()) members["name"] = tool_.name;
    Emit(fmt::format("{}.{}", Names().second, step), std::move(members));
  }

  void Emit(const std::string& type, Json members) {
    if (events_ == nullptr) return;
    members["item_id"] = OpenId();
    members["output_index"] = count_;
    if (has_part()) members["content_index"] = 0;
    events_->Add("response." + type, members);
  }

  const ResponsePlan& plan_;
  EventWriter* const events_;
  std::string closed_;
  size_t count_ = 0;  // Of those.
  bool has_incomplete_ = false;
  int64_t reasoning_tokens_ = 0;

  std::optional<SpanKind> open_;  // The kind of span that lengthens it.
  std::string text_;
  ClientTool tool_;
  std::string call_id_;
};

class ItemsFormat final : public ReplyFormat {
 public:
  ItemsFormat(const ServedModel& model, const TokenizedRequest& request,
              std::shared_ptr<const ResponsePlan> plan)
      : store_(model.response_store),
        plan_(std::move(plan)),
        context_tokens_(model.engine.max_model_len(*request.options.context_bound)),
        prompt_tokens_(std::ssize(request.prompts.front())),
        has_limit_(request.options.max_tokens < INT32_MAX),
        streamed_(*plan_, &events_) {}

  const std::string& id() const override { return plan_->id; }
  std::string LoggedId() const override { return plan_->id.substr(0, kLoggedIdBytes); }

  HttpResponse Whole(std::span<const ReplyPart> choices) const override {
    const ReplyPart& reply = choices.front();
    OutputItems items(*plan_, /*events=*/nullptr);
    items.Add(reply);
    items.Finish(IsCutShort(reply));
    return {.content_type = "application/json", .body = ResponseText(Conclude(reply, items))};
  }

  std::string Events(size_t /*choice*/, const ReplyPart& part, bool /*first*/) override {
    events_.Begin(*plan_);
    streamed_.Add(part);
    if (part.outcome && !Overflows(part)) streamed_.Finish(IsCutShort(part));
    return events_.Take();
  }

  std::string LastEvents(std::span<const ReplyPart> choices) const override {
    const ReplyPart& last = choices.front();
    if (Overflows(last)) {
      return FailureEvents(ErrorResponse(
          {ErrorCode::kContextLengthExceeded,
           fmt::format("The prompt of {} tokens and the reply filled the context of {}.",
                       prompt_tokens_, context_tokens_),
           "input"}));
    }
    const StoredResponse response = Conclude(last, streamed_);
    EventWriter events = events_;
    events.AddResponse(fmt::format("response.{}", StatusOf(last, streamed_)), response.envelope,
                       response.output);
    return events.Take();
  }

  std::string FailureEvents(const HttpResponse& failure) const override {
    EventWriter events = events_;
    events.AddFailure(*plan_, ErrorIn(failure), streamed_.closed());
    return events.Take();
  }

 private:
  static bool IsCutShort(const ReplyPart& last) {
    return last.outcome->reason != FinishReason::kStop;
  }

  // A call that was sent and then broke counts as cut short, so that no client runs it.
  static std::string_view StatusOf(const ReplyPart& last, const OutputItems& items) {
    return IsCutShort(last) || items.has_incomplete() ? "incomplete" : "completed";
  }

  // Codex shortens its history until the prompt for a summary just fits, and goes on shortening it
  // only for this error. An incomplete response would leave it with no summary, for good.
  bool Overflows(const ReplyPart& last) const {
    return !has_limit_ && IsCutShort(last) &&
           prompt_tokens_ + last.outcome->completion_tokens >= context_tokens_;
  }

  // It is stored before the client hears of its end, and so can name it at once.
  StoredResponse Conclude(const ReplyPart& last, const OutputItems& items) const {
    const Outcome& outcome = *last.outcome;
    Json usage = {{"input_tokens", prompt_tokens_},
                  {"input_tokens_details",
                   {{"cached_tokens", outcome.cached_tokens}, {"cache_write_tokens", 0}}},
                  {"output_tokens", outcome.completion_tokens},
                  {"output_tokens_details", {{"reasoning_tokens", items.reasoning_tokens()}}},
                  {"total_tokens", prompt_tokens_ + outcome.completion_tokens}};
    AddDroppedTokens({&last, 1}, usage);
    Json members = {{"usage", usage}};
    const std::string_view status = StatusOf(last, items);
    if (status == "completed") {
      members["completed_at"] = std::time(nullptr);
    } else {
      members["incomplete_details"] = {{"reason", "max_output_tokens"}};
    }
    StoredResponse response{.id = plan_->id,
                            .previous_id = plan_->previous_id,
                            .input = plan_->input,
                            .output = items.closed(),
                            .envelope = Envelope(*plan_, status, members)};
    if (plan_->origin) store_->Add(*plan_->origin, response, std::chrono::steady_clock::now());
    return response;
  }

  ResponseStore* const store_;
  const std::shared_ptr<const ResponsePlan> plan_;
  const int64_t context_tokens_;
  const int64_t prompt_tokens_;
  const bool has_limit_;
  EventWriter events_;
  OutputItems streamed_;
};

}  // namespace

std::unique_ptr<ReplyFormat> ResponseFormat(const ServedModel& model,
                                            const TokenizedRequest& request,
                                            std::shared_ptr<const ResponsePlan> plan) {
  return std::make_unique<ItemsFormat>(model, request, std::move(plan));
}

std::string OverflowEvents(const ResponsePlan& plan, const Error& error) {
  EventWriter events;
  events.AddFailure(plan, ErrorIn(ErrorResponse(error)), "[]");
  return events.Take();
}

std::string ResponseText(const StoredResponse& stored) {
  return WithMember(stored.envelope, "output", stored.output);
}

}  // namespace kvkeep::responses
