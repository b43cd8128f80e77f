// The text on which KV constants are calibrated: a little each of prose, chat, code, figures and
// other languages. A change here changes the constants of every model.
#pragma once

#include <string_view>

namespace kvkeep {

inline constexpr std::string_view kCalibrationText =
    R"text(The ferry left the north quay at a quarter past six, before the fog had lifted. Most of those on board worked at the cannery across the bay, and they had long ago stopped looking at the water. A boy near the rail asked his grandmother why the gulls followed the boat. "Because they remember," she said, "that somebody always drops something."

Peat forms where plants die faster than they can rot. In cold, waterlogged ground it gathers at about one millimetre a year, so a bog 4 metres deep may have begun around 2000 BC. Draining was encouraged by law throughout the 19th century; by 1975, more than 80% of the region's wetland had been lost (see Table 2).

User: My loaf keeps coming out flat. What am I doing wrong?
Assistant: The usual causes are:
1. **Old yeast.** Stir some into warm water and see whether it foams.
2. Too long a second rise, which lets the dough collapse.

def median(values: list[float]) -> float:
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

{"name": "find_orders", "arguments": {"customer_id": 48213, "status": "shipped", "limit": 5}}

If 3x + 7 = 22, then x = 5, and the triangle's area is 12.5 square units.

Le marché ouvre tôt le samedi, même quand il pleut. Morgen fährt der Zug erst um neun Uhr ab. ¿Dónde dejaste las llaves? 今天下午我们去图书馆看书。Завтра будет холодно.

The council voted on Tuesday to close the old bridge to lorries, after engineers reported cracks in two of its five arches. Shopkeepers fear that the detour, which adds eleven minutes to a journey, will cost them trade. The tenant shall not, without prior written consent, assign or sublet any part of the premises. In the second half the visitors scored twice, and the album, released that autumn, stayed in the charts for thirty weeks. Patients who took the lower dose recovered as quickly as the others, although the study was too small to be certain. I thought about it all the way home, and decided that I would write to her after all.
)text";

}  // namespace kvkeep
