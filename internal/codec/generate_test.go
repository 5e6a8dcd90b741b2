package codec

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"time"
	"unsafe"

	"pgregory.net/rapid"
)

// This file generates types, and values of them, with all that encoding/json treats in a special way.
// Reflection cannot make a type with methods, a name or an unexported embedded field, so those are declared.

type (
	verbatim string // writes its text as JSON, and reads it back
	masked   string // cannot read itself
	lowered  string // only reads itself
	level    uint8  // refuses to read a large one
	halved   int    // comes back as another number
	byRef    struct{ N int64 }
	twoFaced int // is written by one of two methods, depending on whether it has an address
	touchy   int // panics when it is read
	optional struct{ Set bool }
	spaced   int // cannot read what it writes once JSON has compacted that
	mixed    int // writes text, and reads JSON
	balance  struct{ Cents, Fee int }

	inner struct {
		ID   int64
		Note any
	}
	Left        struct{ ID, Name string }
	Right       struct{ ID, Shop any }
	timePointer *time.Time
	bigPointer  *big.Int
	list        struct {
		Next *list
		Item any
	}
	selfEmbedding struct {
		*selfEmbedding //nolint:unused // It is filled by reflection.
		N              int
	}
)

func (v verbatim) MarshalJSON() ([]byte, error) { return []byte(v), nil }
func (v *verbatim) UnmarshalJSON(data []byte) error {
	*v = verbatim(data)
	return nil
}

func (masked) MarshalText() ([]byte, error) { return []byte("***"), nil }

func (l *lowered) UnmarshalText(text []byte) error {
	*l = lowered(strings.ToLower(string(text)))
	return nil
}

func (l level) MarshalText() ([]byte, error) { return fmt.Append(nil, uint8(l)), nil }
func (l *level) UnmarshalText(text []byte) error {
	if len(text) > 1 {
		return errors.New("no such level")
	}
	*l = level(text[0] - '0')
	return nil
}

func (h halved) MarshalJSON() ([]byte, error) { return json.Marshal(int(h)) }
func (h *halved) UnmarshalJSON(data []byte) error {
	err := json.Unmarshal(data, (*int)(h))
	*h /= 2
	return err
}

func (b *byRef) MarshalJSON() ([]byte, error)    { return json.Marshal(b.N) }
func (b *byRef) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &b.N) }

func (f twoFaced) MarshalText() ([]byte, error)     { return []byte("text"), nil }
func (f *twoFaced) MarshalJSON() ([]byte, error)    { return json.Marshal(int(*f)) }
func (f *twoFaced) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, (*int)(f)) }

func (touchy) MarshalText() ([]byte, error) { return []byte("a"), nil }
func (*touchy) UnmarshalText([]byte) error  { panic("touched") }

func (optional) MarshalJSON() ([]byte, error) { return []byte("null"), nil }
func (o *optional) UnmarshalJSON([]byte) error {
	o.Set = true
	return nil
}

func (spaced) MarshalJSON() ([]byte, error) { return []byte("[ ]"), nil }
func (*spaced) UnmarshalJSON(data []byte) error {
	if string(data) != "[ ]" {
		return errors.New("not as it was written")
	}
	return nil
}

func (m mixed) MarshalText() ([]byte, error)     { return json.Marshal(int(m)) }
func (m *mixed) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, (*int)(m)) }

func (b balance) IsZero() bool { return b.Cents == 0 }

func typesOf(values ...any) (types []reflect.Type) {
	for _, v := range values {
		types = append(types, reflect.TypeOf(v))
	}
	return types
}

var (
	anyType     = reflect.TypeFor[any]()
	commonTypes = append(typesOf("", false, 0, int64(0), uint64(0), int32(0), uint8(0), 0.0, float32(0), map[string]any{}, []any{}), anyType, anyType)
	keyTypes    = typesOf("", "", 0, uint64(0), json.Number(""), masked(""), lowered(""), level(0), time.Time{}, netip.Addr{})
	rareTypes   = append(typesOf(
		uintptr(0), uint(0), json.Number(""), json.RawMessage{}, time.Time{}, big.Int{}, netip.Addr{},
		verbatim(""), masked(""), lowered(""), level(0), halved(0), byRef{}, twoFaced(0), touchy(0), optional{}, balance{},
		spaced(0), mixed(0), nullable{}, speed(false), renamed{}, count{}, timePointer(nil), bigPointer(nil), list{}, selfEmbedding{},
		struct{ inner }{}, struct{ *inner }{}, struct{ *Left }{}, struct{ time.Time }{}, struct{ lowered }{},
		struct {
			Left
			*Right
		}{},
		struct {
			inner `json:"in"`
			Left
			Name int
		}{},
		struct {
			big.Int
			Currency string
		}{},
		struct {
			byRef `json:"a"`
			count `json:"b"`
		}{},
		struct {
			sync.Mutex
			N int
		}{},
	), reflect.TypeFor[error](), reflect.TypeFor[json.Marshaler]())

	sampleTags = []string{"", "", "", "", "-", "A", "a", ",omitempty", ",omitzero", ",string"}
	sampleInts = []int64{0, 0, 1, 7, -1, 100, 1 << 53, 1<<53 + 1, 1 << 60, 1<<60 + 24, math.MinInt64, math.MaxInt64}
	// sampleNumbers are also the texts of a json.Number.
	sampleNumbers = []string{"0", "1.50", "-0", "1e2", "1e999", "1e-999", "9007199254740993", "1152921504606847000", "0.10000000000000000001"}
	sampleJSON    = append([]string{"null", `"a"`, `{"a": 1, "a": ["<"]}`, "[9007199254740993]", "\"\xff\"", `"\ud800"`, "{}", ""}, sampleNumbers...)
	sampleTexts   = []string{"", "", "a", "A", "null", "é<\u2028", "a", "b", "\xff", "\ufffd", `\ufffd`, "9007199254740993"}
	sampleFloats  = []float64{0, 0, 1, 0.1, 1.0 / 3, 1 << 60, 1e21, 1e-7, 5e-324, math.Copysign(0, -1), math.MaxFloat32, math.NaN()}
	sampleTimes   = []time.Time{
		{}, time.Unix(1e9, 5).UTC(), time.Unix(1e9, 5).In(time.FixedZone("Z", 0)), time.Unix(1e9, 0).In(time.FixedZone("", 3600)),
	}
)

// pick chooses evenly. rapid's own generators prefer the first few choices.
func pick[T any](t *rapid.T, choices ...T) T {
	const oddMultiplier = 0x9E3779B97F4A7C15
	n := rapid.Uint64().Draw(t, "choice") * oddMultiplier
	return choices[(n>>32)%uint64(len(choices))]
}

func drawType(t *rapid.T, depth int) reflect.Type {
	shape := pick(t, "common", "rare")
	if depth > 0 {
		shape = pick(t, "common", "rare", "pointer", "slice", "array", "map", "struct", "struct")
	}
	switch shape {
	case "common":
		return pick(t, commonTypes...)
	case "rare":
		return pick(t, rareTypes...)
	case "pointer":
		return reflect.PointerTo(drawType(t, depth-1))
	case "slice":
		return reflect.SliceOf(drawType(t, depth-1))
	case "array":
		return reflect.ArrayOf(1, drawType(t, depth-1))
	case "map":
		return reflect.MapOf(pick(t, keyTypes...), drawType(t, depth-1))
	}
	return drawStructType(t, depth)
}

func drawStructType(t *rapid.T, depth int) reflect.Type {
	var fields []reflect.StructField
	for _, name := range []string{"A", "B", "C"}[:pick(t, 1, 1, 2, 3)] {
		field := reflect.StructField{Name: name, Type: drawType(t, depth-1)}
		field.Tag = reflect.StructTag(fmt.Sprintf("json:%q", pick(t, sampleTags...)))
		switch pick(t, "", "", "", "unexported", "embedded") {
		case "unexported":
			field.Name = strings.ToLower(name)
			field.PkgPath = "codec"
		case "embedded":
			field.Type = drawStructType(t, depth-1)
			field.Anonymous = true
		}
		fields = append(fields, field)
	}
	return reflect.StructOf(fields)
}

// drawValue returns a value that has an address. depth limits what its interfaces and recursive types hold.
func drawValue(t *rapid.T, typ reflect.Type, depth int) reflect.Value {
	v := reflect.New(typ).Elem()
	fill(t, v, depth)
	return v
}

func fill(t *rapid.T, v reflect.Value, depth int) {
	// This gives access to an unexported field.
	v = reflect.NewAt(v.Type(), unsafe.Pointer(v.UnsafeAddr())).Elem()
	switch target := v.Addr().Interface().(type) {
	case *time.Time:
		*target = pick(t, sampleTimes...)
	case *big.Int:
		target.SetInt64(pick(t, sampleInts...))
	case *netip.Addr:
		*target = pick(t, netip.Addr{}, netip.IPv6Loopback())
	case *json.Number:
		*target = json.Number(pick(t, sampleNumbers...))
	case *json.RawMessage:
		*target = pick(t, nil, []byte(pick(t, sampleJSON...)), []byte(pick(t, sampleJSON...)))
	case *verbatim:
		*target = verbatim(pick(t, sampleJSON...))
	case *error:
		*target = pick(t, nil, errors.ErrUnsupported)
	case *json.Marshaler:
		*target = pick[json.Marshaler](t, nil, verbatim("1"), (*byRef)(nil))
	default:
		fillByKind(t, v, depth)
	}
}

func fillByKind(t *rapid.T, v reflect.Value, depth int) {
	switch kind := v.Kind(); {
	case kind == reflect.Bool:
		v.SetBool(pick(t, false, true))
	case kind == reflect.String:
		v.SetString(pick(t, sampleTexts...))
	case v.CanInt():
		v.SetInt(pick(t, sampleInts...))
	case v.CanUint():
		v.SetUint(uint64(pick(t, sampleInts...)))
	case v.CanFloat():
		v.SetFloat(pick(t, sampleFloats...))
	case kind == reflect.Array:
		fill(t, v.Index(0), depth)
	case kind == reflect.Struct:
		for _, field := range v.Fields() {
			fill(t, field, depth)
		}
	case depth >= 0 && pick(t, true, true, true, true, false):
		fillReference(t, v, depth)
	}
}

func fillReference(t *rapid.T, v reflect.Value, depth int) {
	switch v.Kind() {
	case reflect.Interface:
		v.Set(drawValue(t, drawType(t, depth-1), depth-1))
	case reflect.Pointer:
		v.Set(drawValue(t, v.Type().Elem(), depth-1).Addr())
		if node, isList := v.Interface().(*list); isList && pick(t, false, false, false, true) {
			node.Next = node
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 0, 0))
		for range pick(t, 0, 1, 1, 2) {
			v.Set(reflect.Append(v, drawValue(t, v.Type().Elem(), depth)))
		}
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range pick(t, 0, 1, 1, 2) {
			v.SetMapIndex(drawValue(t, v.Type().Key(), depth), drawValue(t, v.Type().Elem(), depth))
		}
	}
}
