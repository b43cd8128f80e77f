#include "server/grammar/formats.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "server/grammar/regex.h"

namespace kvkeep {
namespace {

using FormatPatterns = std::map<std::string, std::string>;

const std::string kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
const std::string kIpv4 = kOctet + R"((\.)" + kOctet + "){3}";
const std::string kHexDigit = "[0-9a-fA-F]";
const std::string kHexGroup = kHexDigit + "{1,4}";

std::string AnyOfPatterns(const std::vector<std::string>& patterns) {
  return fmt::format("({})", fmt::join(patterns, "|"));
}

std::string NumbersBetween(int first, int last, int step = 1) {
  std::vector<std::string> numbers;
  for (int number = first; number <= last; number += step)
    numbers.push_back(std::to_string(number));
  return AnyOfPatterns(numbers);
}

std::string HexGroups(int min, int max) {
  if (max == 0) return "";
  return fmt::format("({0}(:{0}){{{1},{2}}}){3}", kHexGroup, std::max(min - 1, 0), max - 1,
                     min == 0 ? "?" : "");
}

// A network's address has no bit set past its prefix.
std::string Ipv4Network() {
  std::vector<std::string> networks = {R"(0\.0\.0\.0/0)"};
  for (int whole = 0; whole < 4; ++whole) {
    std::vector<std::string> rests;
    for (int bits = 1; bits <= 8; ++bits) {
      rests.push_back(fmt::format(R"({}(\.0){{{}}}/{})", NumbersBetween(0, 255, 256 >> bits),
                                  3 - whole, 8 * whole + bits));
    }
    networks.push_back(fmt::format(R"(({}\.){{{}}}{})", kOctet, whole, AnyOfPatterns(rests)));
  }
  return AnyOfPatterns(networks);
}

std::string Ipv6Network() {
  std::vector<std::string> networks = {HexGroups(8, 8) + "/128"};
  for (int groups = 0; groups < 8; ++groups) {
    networks.push_back(HexGroups(groups, groups) + "::/" + NumbersBetween(16 * groups, 128));
    if (groups == 0) continue;
    networks.push_back(fmt::format("({}:){{{}}}{}{{1,2}}00::/{}", kHexGroup, groups - 1, kHexDigit,
                                   16 * groups - 8));
  }
  return AnyOfPatterns(networks);
}

void AddAddresses(FormatPatterns& patterns) {
  std::vector<std::string> forms = {HexGroups(8, 8), "::ffff:" + kIpv4};
  for (int before = 0; before < 8; ++before) {
    forms.push_back(HexGroups(before, before) + "::" + HexGroups(0, 7 - before));
  }
  patterns["ipv4"] = kIpv4;
  patterns["ipv6"] = AnyOfPatterns(forms);
  patterns["ipv4interface"] = kIpv4 + "/" + NumbersBetween(0, 32);
  patterns["ipv6interface"] = patterns["ipv6"] + "/" + NumbersBetween(0, 128);
  patterns["ipv4network"] = Ipv4Network();
  patterns["ipv6network"] = Ipv6Network();
  patterns["ipvanyaddress"] = patterns["ipv4"] + "|" + patterns["ipv6"];
  for (const std::string kind : {"interface", "network"}) {
    patterns["ipvany" + kind] = AnyOfPatterns({patterns["ipv4" + kind], patterns["ipv6" + kind]});
  }
}

void AddTimes(FormatPatterns& patterns) {
  const std::string leap_year =
      R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";
  patterns["date"] = date;
  patterns["time"] = time;
  patterns["date-time"] = date + "T" + time;
  // Few enough digits that the seconds of a day's part fit in 32 bits.
  const std::string seconds = R"(\d{1,9}S)";
  const std::string minutes = R"(\d{1,6}M()" + seconds + ")?";
  const std::string clock = fmt::format(R"(T(\d{{1,5}}H({0})?|{0}|{1}))", minutes, seconds);
  const std::string days = R"(\d{1,6}D)";
  const std::string months = R"(\d{1,5}M()" + days + ")?";
  patterns["duration"] =
      fmt::format(R"(P((\d{{1,4}}Y({0})?|{0}|{1})({2})?|{2}|\d{{1,5}}W))", months, days, clock);
}

// A lookahead bounds each part that would otherwise be a loop within a loop.
void AddNames(FormatPatterns& patterns) {
  const std::string label = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string email = R"([\w+%'-]+(\.[\w+%'-]+)*@()" + label + R"(\.)+[a-zA-Z]{2,})";
  patterns["email"] = patterns["idn-email"] = "(?=.{1,64}$)" + email;
  patterns["name-email"] = "(?=.{1,64}$)(" + email + R"(|\w+( \w+)* <)" + email + ">)";
  patterns["hostname"] = patterns["idn-hostname"] =
      R"((?=[^.]{1,63}(\..{1,63})?$)()" + label + R"(\.)*)" + label;
  patterns[std::string(kShortHostFormat)] = "(?=.{1,48}$)(" + label + R"(\.)*)" + label;

  // Browsers read a host whose last label is a number as an address.
  const std::string host =
      R"(((?![\w.-]{97})([0-9][\w-]*\.|[a-zA-Z][\w-]*\.)*[a-zA-Z][\w-]*|)" + kIpv4 + R"(|\[::1\]))";
  const std::string port = R"((:([1-5]?\d{1,4}|6[0-4]\d{3}))?)";
  const std::string plain = R"([\w.~!$&'()*+,;=:@/?-])";
  const std::string path = "(" + plain + "|%" + kHexDigit + "{2})*";
  const std::string fragment = "(#" + path + ")?";
  const std::string scheme = "[a-z][a-z0-9+.-]{0,23}";
  // The alternatives share one path, so that it is one loop.
  const auto uri = [&](const std::string& bare, const std::string& before_path) {
    return fmt::format("({}|({}){}){}", bare, before_path, path, fragment);
  };
  const std::string web = "https?://" + host + port;
  const std::string any = "(?!file:)" + scheme + "://" + host + port;
  const std::string opaque = R"(|file:///|(mailto|urn|tel|data):[\w+])";
  patterns[std::string(kWebUrlFormat)] = uri(web, web + "[/?]");
  patterns["uri"] = patterns["iri"] = patterns["url"] = uri(any, any + "[/?]" + opaque);
  patterns["uri-reference"] = patterns["iri-reference"] =
      uri(any + "|/?", any + "[/?]" + opaque + R"(|/[\w.~-]|[\w.~-]{0,64}\?|[\w.~-]{1,64}/)") +
      R"(|[\w.~-]{1,64})";
  const std::string user = R"(([\w.~-]{1,32}(:[\w.~!$*+-]{1,64})?@)?)";
  const std::string server = scheme + "://" + user + host + port;
  patterns["multi-host-uri"] = uri(server, server + "[/?]");
  patterns["uri-template"] = R"(([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w{1,32}\})*)";
  const std::string pointer = R"((/([^~\x00-\x1f]|~[01])*)?)";
  patterns["json-pointer"] = pointer;
  patterns["relative-json-pointer"] = R"((0|[1-9]{1,3})(#|)" + pointer + ")";
  patterns["path"] = patterns["file-path"] = patterns["directory-path"] = R"([^\x00-\x1f]+)";
}

void AddEncodings(FormatPatterns& patterns) {
  const auto uuid = [](const std::string& version, const std::string& variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", kHexDigit, version,
                       variant);
  };
  patterns["uuid"] = uuid(kHexDigit, kHexDigit);
  for (int version = 1; version <= 8; ++version) {
    patterns[fmt::format("uuid{}", version)] = uuid(std::to_string(version), "[89abAB]");
  }
  // The bits past the last byte are zeros.
  const auto base64 = [](std::string_view digit, std::string_view optional) {
    return fmt::format("({0}{{4}})*({0}[AQgw](==){1}|{0}{{2}}[AEIMQUYcgkosw048]={1})?", digit,
                       optional);
  };
  patterns["base64"] = base64("[A-Za-z0-9+/]", "");
  patterns["base64url"] = base64(R"([\w-])", "");
  patterns[std::string(kUnpaddedBase64UrlFormat)] = base64(R"([\w-])", "?");
  patterns["fraction"] = R"(-?\d{1,18}(/[1-9]\d{0,17}|\.\d{1,18})?)";
}

struct KnownFormat {
  std::string pattern;
  std::once_flag built;
  Automaton text;
};

std::map<std::string, KnownFormat, std::less<>> ListFormats() {
  FormatPatterns patterns;
  for (const auto add : {AddAddresses, AddTimes, AddNames, AddEncodings}) add(patterns);
  std::map<std::string, KnownFormat, std::less<>> formats;
  for (const auto& [name, pattern] : patterns) formats[name].pattern = "^(" + pattern + ")$";
  return formats;
}

}  // namespace

const Automaton* TextOfFormat(std::string_view format) {
  static auto formats = ListFormats();
  const auto found = formats.find(format);
  if (found == formats.end()) return nullptr;
  KnownFormat& known = found->second;
  std::call_once(known.built, [&] {
    WorkBudget budget(INT64_MAX);
    known.text =
        Minimize(TextMatching(ParseRegex(known.pattern).value(), budget, AnyValidText()).value());
  });
  return &known.text;
}

}  // namespace kvkeep
