package digest

import (
	"bytes"
	"crypto/sha256"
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

func canonical(text string) string { return string(newJSONEncoder(false).encode([]byte(text))) }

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

func TestEncoderMakesEnoughRoom(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, err := json.Marshal(values(4).Draw(t, "value")) // without white space, which would be room to spare
		if err != nil {
			t.Fatal(err)
		}
		before, after := jsonEncoder{}, jsonEncoder{hash: sha256.New()}
		before.makeRoom(text)
		after.encode(text)
		room := func(e *jsonEncoder) [3]int { return [3]int{cap(e.data), cap(e.members), cap(e.objects)} }
		if room(&before) != room(&after) {
			t.Fatalf("for %s, %v grew to %v", text, room(&before), room(&after))
		}
	})
}

func TestCanonicalNumberKeepsTheValue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := rapid.StringMatching(`-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,5})?([eE][+-]?[0-9]{1,2})?`).Draw(t, "number")
		want, _ := new(big.Rat).SetString(number)
		text := string(appendNumber(nil, []byte(number)))
		if got, ok := new(big.Rat).SetString(text); !ok || got.Cmp(want) != 0 {
			t.Fatalf("%s became %s", number, text)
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

func TestValidJSONAgreesWithTheStandardLibrary(t *testing.T) {
	check := func(t rapid.TB, text string) {
		if got := validJSON([]byte(text)); got != json.Valid([]byte(text)) {
			t.Fatalf("validJSON(%.100q) = %v", text, got)
		}
	}
	// Every short sequence of tokens is tried, since few random ones would be nearly valid.
	var extend func(text string, more int)
	extend = func(text string, more int) {
		if check(t, text); more > 0 {
			for _, token := range []string{"{", "}", "[", "]", ",", ":", `""`, "1 "} {
				extend(text+token, more-1)
			}
		}
	}
	extend("", 5)
	for _, depth := range []int{maxJSONDepth, maxJSONDepth + 1} {
		check(t, strings.Repeat("[", depth)+strings.Repeat("]", depth))
		check(t, strings.Repeat(`{"":`, depth)+"0"+strings.Repeat("}", depth))
	}
	rapid.Check(t, func(t *rapid.T) {
		text := spell(t, values(3).Draw(t, "value"))
		at := rapid.IntRange(0, len(text)-1).Draw(t, "at")
		check(t, text)
		check(t, text[:at])
		for _, other := range []string{"", ",", ":", "{", "]", `"`, `\`, "0", "e", " ", "\x00"} {
			check(t, text[:at]+other+text[at+1:])
		}
	})
}

func TestUnquotingAgreesWithTheStandardLibrary(t *testing.T) {
	pieces := rapid.SampledFrom([]string{"a", "é", `\"`, `\\`, `\/`, `\b`, `\f`, `\n`, `\r`, `\t`, `\u00e9`, `\ud83d`, `\uDE00`, `\ud83d\ude00`, "\xff\\n"})
	rapid.Check(t, func(t *rapid.T) {
		token := []byte(`"` + strings.Join(rapid.SliceOfN(pieces, 0, 4).Draw(t, "pieces"), "") + `"`)
		var want string
		if err := json.Unmarshal(token, &want); err != nil {
			t.Fatal(err)
		}
		got, lossless := appendUnquoted(nil, token)
		if lossless == strings.Contains(want, "\ufffd") || (lossless && string(got) != want) {
			t.Fatalf("%s became %q, %v", token, got, lossless)
		}
	})
}
