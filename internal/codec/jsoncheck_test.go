package codec

import (
	"encoding/json"
	"math/big"
	"reflect"
	"slices"
	"testing"
	"time"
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

func TestPlainResultsAreNotChecked(t *testing.T) {
	for _, result := range []any{"text", 1, struct{}{}, sampleReceipt, []*plainReceipt{&sampleReceipt}, struct{ plainReceipt }{sampleReceipt}} {
		data, err := json.Marshal(result)
		if err != nil {
			t.Fatal(err)
		}
		var checked bool
		if allocs := testing.AllocsPerRun(100, func() { checked = needsCheck(reflect.TypeOf(result), data) }); checked || allocs != 0 {
			t.Errorf("%T: checked is %v, after %v allocations", result, checked, allocs)
		}
	}
}

// BenchmarkEncodeResult shows the cost of the check beside that of json.Marshal alone.
func BenchmarkEncodeResult(b *testing.B) {
	benchmarkEncoding(b, "plain", sampleReceipt)
	benchmarkEncoding(b, "marshaler", struct {
		plainReceipt
		Total *big.Int
	}{sampleReceipt, big.NewInt(100)})
	benchmarkEncoding(b, "any", map[string]any{"id": "7", "cents": 100, "paid": true, "lines": []string{"a", "b"}})
}

func benchmarkEncoding[T any](b *testing.B, name string, result T) {
	run := func(variant string, encode func() ([]byte, error)) {
		b.Run(name+"/"+variant, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := encode(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	run("json", func() ([]byte, error) { return json.Marshal(&result) })
	run("dedup", func() ([]byte, error) { return Encode(JSON{}, &result) })
}

// BenchmarkDecodeResult shows the cost of a replay beside that of json.Unmarshal alone.
func BenchmarkDecodeResult(b *testing.B) {
	benchmarkDecoding[string](b, "string", "ch_1")
	benchmarkDecoding[plainReceipt](b, "plain", sampleReceipt)
	benchmarkDecoding[[]plainReceipt](b, "large", slices.Repeat([]plainReceipt{sampleReceipt}, 1000))
	benchmarkDecoding[any](b, "any", map[string]any{"id": "7", "cents": 100, "rate": 1.0 / 3, "lines": []string{"a", "b"}})
	benchmarkDecoding[struct{ Cents int64 }](b, "dropped", sampleReceipt)
}

func benchmarkDecoding[T any](b *testing.B, name string, stored any) {
	data, err := json.Marshal(stored)
	if err != nil {
		b.Fatal(err)
	}
	run := func(variant string, decode func() (T, error)) {
		b.Run(name+"/"+variant, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := decode(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	run("json", func() (value T, err error) {
		err = json.Unmarshal(data, &value)
		return value, err
	})
	run("dedup", func() (T, error) { return Decode[T](JSON{}, data) })
}
