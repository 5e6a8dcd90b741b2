package idemkey

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestParse(t *testing.T) {
	longest := strings.Repeat("键", 255)
	for want, spellings := range map[string][][]string{
		"k":     {{"k"}, {`"k"`}, {" \tk "}, {"k", `"k"`}, {"", "k"}},
		`a"b\c`: {{`a"b\c`}, {`"a\"b\\c"`}},
		"K k":   {{`"K k"`}, {"K k"}},
		longest: {{longest}, {`"` + longest + `"`}},
	} {
		for _, values := range spellings {
			if key, err := Parse(values...); key != want {
				t.Errorf("Parse(%q) = %q, %v", values, key, err)
			}
		}
	}
	for cause, spellings := range map[string][][]string{
		"no idempotency key": {nil, {""}, {`""`}},
		"two different":      {{"a", "b"}, {"a", "A"}},
		"256 characters":     {{longest + "k"}, {`"k` + longest + `"`}},
		"closing quote":      {{`"`}, {`"k`}, {`"k\"`}, {`"a", "b"`}},
		"are escapes":        {{`"\n"`}, {`"\`}},
	} {
		for _, values := range spellings {
			if key, err := Parse(values...); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("Parse(%q) = %q, %v; want %q", values, key, err, cause)
			}
		}
	}
}

func FuzzQuotedKeyEqualsItself(f *testing.F) {
	for _, seed := range []string{"k", `"k"`, `\`, `"\`, "\xff "} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if key, err := Parse(text); err == nil && (key == "" || utf8.RuneCountInString(key) > maxLength) {
			t.Errorf("Parse(%q) = %q", text, key)
		}
		quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + `"`
		if key, err := Parse(quoted); key != text && utf8.RuneCountInString(text) <= maxLength {
			t.Errorf("Parse(%q) = %q, %v", quoted, key, err)
		}
	})
}
