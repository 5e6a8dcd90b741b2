package codec

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// EncodeInput does not decode such an input. If it were wrong, a task would be stored that no process can read.
func TestAnInputThatIsNotDecodedComesBack(t *testing.T) {
	var checked int
	rapid.Check(t, func(t *rapid.T) {
		for range 100 {
			typ := drawType(t, 3)
			if !inputTypeOf(typ).alwaysComesBack {
				continue
			}
			first := drawValue(t, typ, 3)
			data, err := marshalOrRecover(first)
			if err != nil || !surelyReplays(first, data) && !passesFully(first, data) {
				continue // The checks of a result refuse it.
			}
			checked++
			replay := reflect.New(typ)
			if err := (inputJSON{}).Unmarshal(data, replay.Interface()); err != nil {
				t.Fatalf("the %s whose JSON is %.500s cannot be read: %v", typ, data, err)
			}
			if err := new(valueWalk).findUnequal(first, replay.Elem()); err != nil || needsZeros(replay.Elem().Interface()) {
				t.Fatalf("the %s whose JSON is %.500s needs zeros, or differs: %v", typ, data, err)
			}
		}
	})
	if t.Logf("%d inputs were checked", checked); checked == 0 {
		t.Error("no generated type was of this sort")
	}
}

func TestAnInputThatOnlyItsReplayWouldOmitIsRefused(t *testing.T) {
	type filter struct {
		Tags  []string `json:",omitempty"`
		Range [2]int
	}
	type search struct {
		Filter filter `json:",omitzero"`
	}
	type searches struct {
		Filters [1]filter `json:",omitzero"`
	}
	odd := filter{Tags: []string{}}
	if in, err := EncodeInput(JSON{}, &search{odd}); err == nil {
		t.Errorf("%s is accepted", in.Data)
	}
	if in, err := EncodeInput(JSON{}, &searches{[1]filter{odd}}); err == nil {
		t.Errorf("%s is accepted", in.Data)
	}
}

func TestAPlainInputIsDecodedOnlyForItsValue(t *testing.T) {
	type line struct {
		SKU string
		Due time.Time `json:",omitzero"`
	}
	lines := slices.Repeat([]line{{SKU: "A-100"}}, 1000)
	var in Input[[]line]
	toEncode := testing.AllocsPerRun(5, func() { _, _ = json.Marshal(&lines) })
	if allocs := testing.AllocsPerRun(5, func() { in, _ = EncodeInput(JSON{}, &lines) }); allocs > toEncode+100 {
		t.Errorf("%v allocations, where json.Marshal makes %v", allocs, toEncode)
	}
	if value, err := in.Value(); err != nil || !slices.Equal(value, lines) || &value[0] == &lines[0] {
		t.Errorf("the value is not an equal copy; error = %v", err)
	}
}

// brokenCodec is a user's codec that cannot read what it writes.
type brokenCodec struct{ JSON }

func (brokenCodec) Unmarshal([]byte, any) error { return ErrNoResult }

func TestAnotherCodecMustReadEvenAPlainInput(t *testing.T) {
	if _, err := EncodeInput(brokenCodec{}, new("text")); err == nil {
		t.Error("the input is accepted")
	}
}

func TestAMarshalerThatWritesAZeroNeedsZeros(t *testing.T) {
	for written, want := range map[verbatim]bool{
		"0": true, "false": true, `""`: true, "[]": true, "{}": true, `{"a":0}`: true,
		`"0001-01-01T00:00:00Z"`: true, `"\u0030001-01-01T00:00:00Z"`: true,
		"null": false, "0.5": false, "true": false, `"0"`: false, `{"a":1}`: false,
	} {
		if got := needsZeros(written); got != want {
			t.Errorf("%s: needsZeros = %t", written, got)
		}
	}
}
