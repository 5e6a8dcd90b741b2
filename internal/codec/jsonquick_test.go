package codec

import (
	"bytes"
	"encoding/json"
	"math/big"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

type plainReceipt struct {
	ID     string `json:"id"`
	Cents  int64
	PaidAt time.Time `json:",omitzero"`
	Lines  []struct{ Name, Note string }
	Labels map[string]*string
	Scan   []byte
	Err    error `json:"-"`
}

var sampleReceipt = plainReceipt{ID: "café <7>", Cents: 100, PaidAt: time.Unix(1e9, 0), Lines: make([]struct{ Name, Note string }, 3)}

// encoded returns result as Encode sees it, which is with an address, and its JSON.
func encoded(t *testing.T, result any) (reflect.Value, []byte) {
	pointer := pointerTo(reflect.ValueOf(result))
	data, err := json.Marshal(pointer)
	if err != nil {
		t.Fatal(err)
	}
	return reflect.ValueOf(pointer).Elem(), data
}

func TestCommonResultsPassTheQuickCheckWithoutAllocating(t *testing.T) {
	type envelope struct {
		ID    int64
		Data  any
		Raw   json.RawMessage
		Err   error
		cache []int
	}
	for _, result := range []any{
		"text", 1, struct{}{}, sampleReceipt, []*plainReceipt{&sampleReceipt}, struct{ plainReceipt }{sampleReceipt},
		envelope{ID: 1<<53 + 1, cache: []int{}, Data: slices.Repeat([]plainReceipt{sampleReceipt}, 100), Raw: []byte(`{"a": 1e999}`)},
		envelope{Data: map[string]any{"id": "7", "cents": 100, "rate": 1.0 / 3, "lines": []any{map[string]any{"tags": []string{"a"}}}}},
	} {
		first, data := encoded(t, result)
		var isSure bool
		allocs := testing.AllocsPerRun(10, func() { isSure = surelyReplays(first, data) })
		if !isSure || allocs != 0 {
			t.Errorf("%T: sure is %v, after %v allocations", result, isSure, allocs)
		}
	}
}

func TestCommonMarshalersPassTheQuickCheck(t *testing.T) {
	type booking struct {
		Cents  *big.Int
		Client netip.Addr
	}
	sample := booking{big.NewInt(100), netip.IPv6Loopback()}
	for _, result := range []any{sample, []any{sample, json.Number("1.5")}, map[string]booking{"a": sample}} {
		if !surelyReplays(encoded(t, result)) {
			t.Errorf("%T is left to the full check", result)
		}
	}
}

// foldedInPlace loses its case, and changes the bytes that it reads.
type foldedInPlace string

func (f foldedInPlace) MarshalText() ([]byte, error) { return []byte(f), nil }
func (f *foldedInPlace) UnmarshalText(text []byte) error {
	copy(text, bytes.ToLower(text))
	*f = foldedInPlace(text)
	return nil
}

// buffered loses its case, and writes each text into the same buffer.
type buffered string

var sharedBuffer [8]byte

func (b buffered) MarshalText() ([]byte, error) { return append(sharedBuffer[:0], b...), nil }
func (b *buffered) UnmarshalText(text []byte) error {
	*b = buffered(bytes.ToLower(text))
	return nil
}

func TestMethodsThatReuseTheirBytesHideNoLoss(t *testing.T) {
	for _, result := range []any{foldedInPlace("ABC"), buffered("ABC")} {
		if surelyReplays(encoded(t, result)) {
			t.Errorf("the quick check passes a %T", result)
		}
	}
}

// passesFully is checkFully for a type that is made at run time.
func passesFully(first reflect.Value, data []byte) (passes bool) {
	defer func() {
		if recover() != nil {
			passes = false
		}
	}()
	replay := reflect.New(first.Type()).Elem()
	return jsonTypeOf(first.Type()).unkept() == nil && readJSON(data, replay) == nil && checkReplay(first, replay) == nil
}

// Encode asks the full check about all that the quick one does not pass. So the
// verdicts with and without the quick check are the same if this property holds.
func TestQuickCheckPassesOnlyWhatTheFullCheckDoes(t *testing.T) {
	var passed, refused int
	rapid.Check(t, func(t *rapid.T) {
		for range 100 {
			first := drawValue(t, drawType(t, 3), 3)
			data, err := marshalOrRecover(first)
			if err != nil {
				continue // Encode stops here, as for a NaN or a cycle.
			}
			isSure, passes := surelyReplays(first, data), passesFully(first, data)
			switch {
			case isSure && !passes:
				t.Fatalf("only the quick check passes the %s whose JSON is %.500s", first.Type(), data)
			case isSure:
				passed++
			case !passes:
				refused++
			}
		}
	})
	t.Logf("the quick check passed %d values, and the full one refused %d", passed, refused)
	if min(passed, refused) < (passed+refused)/20 {
		t.Error("the generated values are nearly all of one sort")
	}
}

func marshalOrRecover(v reflect.Value) (data []byte, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = failed("%v", p)
		}
	}()
	return json.Marshal(v.Addr().Interface())
}

func TestNestingTooDeepToDecodeIsRefused(t *testing.T) {
	nest := func(levels int, core any) any {
		for range levels {
			core = []any{core}
		}
		return core
	}
	brackets := func(levels int) []byte { return []byte(strings.Repeat("[", levels) + strings.Repeat("]", levels)) }
	for name, deep := range map[string]func(levels int) any{
		"slices":       func(levels int) any { return nest(levels, 1) },
		"a RawMessage": func(levels int) any { return nest(10, json.RawMessage(brackets(levels-10))) },
		"a marshaler":  func(levels int) any { return nest(10, verbatim(brackets(levels-10))) },
	} {
		for levels, wantErr := range map[int]bool{10_000: false, 10_001: true} {
			if _, err := Encode(JSON{}, new(deep(levels))); (err != nil) != wantErr {
				t.Errorf("%s, %d levels: error = %v", name, levels, err)
			}
		}
	}
}

func TestAnOffsetWithSecondsIsRefusedOnEitherSideOfUTC(t *testing.T) {
	for offset, wantErr := range map[int]bool{3600: false, -3600: false, 3630: true, -3630: true, 30: true, -30: true} {
		if _, err := Encode(JSON{}, new(time.Unix(1e9, 0).In(time.FixedZone("", offset)))); (err != nil) != wantErr {
			t.Errorf("an offset of %d s: error = %v", offset, err)
		}
	}
}
