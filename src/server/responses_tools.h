// The tools of a Responses request. The model sees them all as functions, in one flat list.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"
#include "server/fields.h"

namespace lockstep::server {

// The model's name for a tool. `space` is empty outside a namespace.
std::string flat_name(std::string_view space, std::string_view name);

// A tool as the client knows it.
struct Callee {
  std::string space;
  std::string name;
  bool custom = false;
};

// Valid while the RequestBody lives.
class ResponsesTools {
 public:
  explicit ResponsesTools(Field root);

  // Sets the tools and the choice.
  void offer(Conversation& conversation) const;

  // A name that was not offered is taken for a function's, which the client will report.
  Callee find(const std::string& flat) const;

  // The request's `tools`, without those that were left out.
  JsonArray echo() const;

 private:
  struct Entry {
    Field field;
    Callee callee;
    std::string flat;
    std::string preface;  // its namespace's description, if it is the first there
  };

  void add_all(const Field& tools);
  void add(const Field& tool, const std::string& space, std::string preface);
  void allow_namespace(const Field& name, Conversation& conversation) const;

  Field root_;
  Field choice_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::server
