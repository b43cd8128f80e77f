// Writes GBNF, the notation of libllama's grammar sampler.
//
// That sampler keeps a stack for each way in which the text may go on, and its time for a token
// grows with the square of their number. So what is written here says how many it can need: its
// width.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/grammar/automaton.h"
#include "server/grammar/loops.h"

namespace kvkeep {

struct GbnfTerm {
  std::string text;  // Can stand in a sequence.
  int64_t width = 1;
};

// Matches exactly `text`, which is valid UTF-8.
std::string GbnfLiteral(std::string_view text);
std::string GbnfClass(const CharSet& characters);

class Gbnf {
 public:
  // The names of rules begin with `prefix`, so that the texts of several writers can be joined.
  explicit Gbnf(std::string prefix) : prefix_(std::move(prefix)) {}

  std::string NewName();
  void Define(std::string_view name, std::string_view body);
  // The name of a rule with this body.
  std::string Rule(const std::string& body);

  // One of the keys, and then its term. The keys share their beginnings. There is at least one.
  GbnfTerm OneOf(const std::map<std::string, std::string>& terms_by_text);

  // The width is how many parses can be inside an `item` at once.
  GbnfTerm Repeat(const std::string& item, int64_t min, std::optional<int64_t> max);

  // What `automaton` accepts, which is something, in JSON's spelling of a string's characters.
  GbnfTerm Accepted(const Automaton& automaton);

  // The same, with at most `rounds` of each loop.
  GbnfTerm Accepted(const LoopedAutomaton& automaton, int64_t rounds);

  // Spares the work of writing a term again. A key is no rule's body.
  const GbnfTerm* Recall(const std::string& key) const;
  GbnfTerm Remember(const std::string& key, GbnfTerm term);

  // Takes back all that was written since the last Commit.
  void Undo();
  void Commit();

  const std::string& text() const { return text_; }

 private:
  using Entry = std::map<std::string, std::string>::const_iterator;

  GbnfTerm OneOf(Entry begin, Entry end, size_t offset);
  // A state's term in `before` comes ahead of its edges.
  GbnfTerm WriteStates(const Automaton& automaton, const std::map<int32_t, GbnfTerm>& before);
  std::string Exactly(const std::string& item, int64_t count);
  std::string UpTo(const std::string& item, int64_t count);

  const std::string prefix_;
  int64_t names_ = 0;
  std::map<std::string, GbnfTerm> terms_;  // By a rule's body, or by a key.
  std::vector<std::map<std::string, GbnfTerm>::iterator> uncommitted_;
  size_t committed_bytes_ = 0;
  std::string text_;
};

}  // namespace kvkeep
