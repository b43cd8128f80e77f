#include "server/monitor/page/page_routes.h"

#include <array>
#include <string>
#include <string_view>

namespace kvkeep {
namespace {

struct PageFile {
  std::string_view name;
  const char* text;
};

constexpr std::array kFiles = {
#include "page_files.inc"
};

// With Trusted Types required and no policy allowed, the browser refuses to parse a string as HTML.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const char* ContentType(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "text/html; charset=utf-8";
}

Route FileRoute(const PageFile& file) {
  return {"GET", file.name == "index.html" ? "/" : "/page/" + std::string(file.name),
          Route::Thread::kIo, [file](const HttpRequest&, const Responder& responder) {
            responder.Send({.content_type = ContentType(file.name),
                            .body = file.text,
                            .headers = {{"Content-Security-Policy", kPolicy},
                                        {"X-Content-Type-Options", "nosniff"},
                                        {"Cache-Control", "no-cache"}}});
          }};
}

}  // namespace

std::vector<Route> PageRoutes() {
  std::vector<Route> routes;
  routes.reserve(kFiles.size());
  for (const PageFile& file : kFiles) routes.push_back(FileRoute(file));
  return routes;
}

}  // namespace kvkeep
