package digest

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestTheOrderOfMembersCountsWhereAStructWouldShowIt(t *testing.T) {
	type fields struct{ A, B, K, É int }
	names := []string{"a", "A", `\u0061`, "b", "B", "k", "\u212a", "é", "É", "ab"}
	member := rapid.Custom(func(t *rapid.T) string {
		return fmt.Sprintf(`"%s":%d`, rapid.SampledFrom(names).Draw(t, "name"), rapid.IntRange(1, 3).Draw(t, "value"))
	})
	rapid.Check(t, func(t *rapid.T) {
		members := rapid.SliceOfN(member, 0, 5).Draw(t, "members")
		first := "{" + strings.Join(members, ",") + "}"
		second := "{" + strings.Join(rapid.Permutation(members).Draw(t, "order"), ",") + "}"
		var ofFirst, ofSecond fields
		if json.Unmarshal([]byte(first), &ofFirst) != nil || json.Unmarshal([]byte(second), &ofSecond) != nil {
			t.Fatal("the JSON is invalid")
		}
		if ofFirst != ofSecond && canonical(first) == canonical(second) {
			t.Fatalf("%s and %s count as one", first, second)
		}
	})
}

func TestOnlyCaseVariantsChangeADigest(t *testing.T) {
	for text, hasCaseVariants := range map[string]bool{
		`{"a":1,"A":2}`: true, `[{"x":{"b":0,"A":[1],"a":[2]}}]`: true, `{"a":1,"a":2,"A":2}`: true,
		`{"a":1,"A":1}`: false, `{"a":1,"a":2}`: false, `{"b":1,"A":2,"aB":3}`: false, `{"a":{"A":1}}`: false, `{"a":1,"A":1,"b":2,"b":3}`: false,
	} {
		now, inVersion1 := newJSONEncoder(false), newJSONEncoder(true)
		isChanged := string(now.encode([]byte(text))) != string(inVersion1.encode([]byte(text)))
		if isChanged != hasCaseVariants || now.hasCaseVariants != hasCaseVariants {
			t.Errorf("%s has another digest: %t, and case variants: %t", text, isChanged, now.hasCaseVariants)
		}
	}
	if canonical(`{"b":0,"a":1,"A":2}`) != canonical(`{"a":1,"A":2,"b":0}`) {
		t.Error("the order of the other members counts")
	}
}
