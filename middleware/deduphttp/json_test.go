package deduphttp

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math/big"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"pgregory.net/rapid"
)

func canonical(text string) string {
	data, _ := appendJSON(nil, []byte(text))
	return string(data)
}

// values draws from few enough that two are often equal, or nearly so.
func values(depth int) *rapid.Generator[any] {
	texts := rapid.StringOfN(rapid.SampledFrom([]rune("a\"\\,😀\ufffd")), 0, 2, -1)
	choices := []*rapid.Generator[any]{rapid.SampledFrom([]any{nil, true, false, 0, 1, -1, 10, 100}), texts.AsAny()}
	if depth > 0 {
		choices = append(choices, rapid.SliceOfN(values(depth-1), 0, 3).AsAny(), rapid.MapOfN(texts, values(depth-1), 0, 3).AsAny())
	}
	return rapid.OneOf(choices...)
}

// spell writes v in one of its many ways.
func spell(t *rapid.T, v any) string {
	pick := func(ways ...string) string { return rapid.SampledFrom(ways).Draw(t, "way") }
	var text string
	var parts []string
	switch v := v.(type) {
	case int:
		text = pick(fmt.Sprint(v), fmt.Sprint(v, ".00"), fmt.Sprint(v*10, "e-1"), fmt.Sprintf("%E", float64(v)))
	case string:
		for _, r := range v {
			plain, _ := json.Marshal(string(r))
			escaped := ""
			for _, unit := range utf16.Encode([]rune{r}) {
				escaped += fmt.Sprintf(pick(`\u%04x`, `\u%04X`), unit)
			}
			text += pick(string(plain[1:len(plain)-1]), escaped)
		}
		text = `"` + text + `"`
	case []any:
		for _, element := range v {
			parts = append(parts, spell(t, element))
		}
		text = "[" + strings.Join(parts, ",") + pick("]", " ]")
	case map[string]any:
		for _, name := range rapid.Permutation(slices.Sorted(maps.Keys(v))).Draw(t, "order") {
			parts = append(parts, spell(t, name)+":"+spell(t, v[name]))
		}
		text = "{" + strings.Join(parts, ",") + pick("}", " }")
	default:
		literal, _ := json.Marshal(v)
		text = string(literal)
	}
	return pick("", " ", "\r\n\t") + text + pick("", " ", "\n")
}

func TestJSONIsTheSameExactlyIfItsValueIs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seen := map[string]any{}
		for _, v := range rapid.SliceOfN(values(3), 10, 10).Draw(t, "values") {
			one, other := spell(t, v), spell(t, v)
			if canonical(one) != canonical(other) {
				t.Fatalf("%s differs from %s", one, other)
			}
			if before, ok := seen[canonical(one)]; ok && !reflect.DeepEqual(before, v) {
				t.Fatalf("%#v is the same as %#v", before, v)
			}
			seen[canonical(one)] = v
		}
	})
}

func TestCanonicalNumberKeepsTheValue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := rapid.StringMatching(`-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,5})?([eE][+-]?[0-9]{1,2})?`).Draw(t, "number")
		want, _ := new(big.Rat).SetString(number)
		if got, ok := new(big.Rat).SetString(canonicalNumber(number)); !ok || got.Cmp(want) != 0 {
			t.Fatalf("%s became %s", number, canonicalNumber(number))
		}
	})
}

func FuzzJSONIgnoresSpace(f *testing.F) {
	for _, seed := range []string{`{"a":[1,{}],"\ud800":"\\"}`, `-0.0e+00`, "\"\xff\"", strings.Repeat(`{"a":[`, 40) + strings.Repeat("]}", 40)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var spaced bytes.Buffer
		if json.Indent(&spaced, []byte(text), " ", "") == nil && canonical(text) != canonical(spaced.String()) {
			t.Errorf("%q differs from %q", text, &spaced)
		}
	})
}
