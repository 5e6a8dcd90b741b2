package codec

import (
	"bytes"
	"reflect"
	"unicode/utf8"

	"github.com/dedup/dedup/internal/marshaler"
)

// Decoding a result and comparing it costs ten times as much as encoding it. This file has the quick check, which
// spares most results that by looking at the value alone. It never refuses a result. Where it is not sure, it leaves the
// verdict to the full check in jsoncheck.go, so it need not know the rare things that encoding/json does.

// JSON encodes to any depth, and decodes only to 10,000 levels. The quick check shares those out.
const (
	maxQuickDepth = 500   // for the value
	maxOwnDepth   = 9_000 // for the JSON that a marshaler within it writes
)

// surelyReplays reports whether the full check is certain to pass first, whose JSON is data.
func surelyReplays(first reflect.Value, data []byte) (isSure bool) {
	// The full check reports a marshaler that panics.
	defer func() {
		if recover() != nil {
			isSure = false
		}
	}()
	// JSON replaces invalid UTF-8 with U+FFFD, which it may write escaped or as it is.
	if bytes.Contains(data, escapedRuneError) || bytes.Contains(data, runeError) {
		return false
	}
	j := jsonTypeOf(first.Type())
	return j.unkept() == nil && place{}.keeps(j, first)
}

var escapedRuneError, runeError = []byte(`\ufffd`), []byte(string(utf8.RuneError))

// A place is where a part of a result is.
type place struct {
	depth int
	// inAny means that the part is within an `any`, and so replays as JSON's own types: maps, slices and float64.
	inAny bool
}

// keeps reports whether v, whose type j describes, is certain to come back from this place.
func (p place) keeps(j *jsonType, v reflect.Value) bool {
	if j.plain && (!p.inAny || !j.holdsLongNumber()) {
		return true
	}
	p.depth++
	if p.depth > maxQuickDepth {
		return false
	}
	if j.marshaler != nil {
		return j.ownMarshaler && p.keepsMarshaler(j.marshaler, v)
	}
	if j.readsItself && !p.inAny {
		return false
	}
	switch v.Kind() {
	case reflect.String:
		return v.Type() != jsonNumberType || floatsKeep([]byte(v.String()))
	case reflect.Int, reflect.Int64:
		return fitsFloat(v.Int())
	case reflect.Uint, reflect.Uint64, reflect.Uintptr:
		return fitsFloat(v.Uint())
	case reflect.Interface:
		// JSON cannot decode into an interface that has methods.
		return v.IsNil() || v.NumMethod() == 0 && p.keepsAny(v.Interface())
	case reflect.Pointer:
		return v.IsNil() || !isNamedPointer(v.Type()) && p.keeps(j.elem(), v.Elem())
	case reflect.Slice, reflect.Array:
		return p.keepsItems(j.elem(), v)
	case reflect.Map:
		return p.keepsEntries(j.elem(), v)
	case reflect.Struct:
		return p.keepsFields(j, v)
	}
	return true
}

// keepsAny is keeps for what an `any` holds. It takes JSON's own types without reflection, which allocates for each entry of a map.
func (p place) keepsAny(held any) bool {
	p.inAny = true
	p.depth++
	if p.depth > maxQuickDepth {
		return false
	}
	switch held := held.(type) {
	case nil, bool, string, float64:
	case []any:
		for _, item := range held {
			if !p.keepsAny(item) {
				return false
			}
		}
	case map[string]any:
		for _, member := range held {
			if !p.keepsAny(member) {
				return false
			}
		}
	default:
		v := reflect.ValueOf(held)
		return p.keeps(jsonTypeOf(v.Type()), v)
	}
	return true
}

func (p place) keepsItems(item *jsonType, list reflect.Value) bool {
	for i := range list.Len() {
		if !p.keeps(item, list.Index(i)) {
			return false
		}
	}
	return true
}

func (p place) keepsEntries(item *jsonType, entries reflect.Value) bool {
	if key := entries.Type().Key(); entries.Len() > 0 && (!isPlainKey(key) || key == jsonNumberType) {
		return false
	}
	for entry := entries.MapRange(); entry.Next(); {
		if !p.keeps(item, entry.Value()) {
			return false
		}
	}
	return true
}

func (p place) keepsFields(j *jsonType, v reflect.Value) bool {
	for i := range j.fields {
		field := &j.fields[i]
		value := field.in(v)
		var isKept bool
		switch {
		case field.dropped:
			isKept = marshaler.IsEmpty(value)
		case field.irregular:
			isKept = false
		case field.quoted:
			// A number in quotes keeps its digits in an `any` too.
			isKept = field.described().plain && marshaler.Pointee(field.Type) != jsonNumberType
		default:
			isKept = p.keeps(field.described(), value)
		}
		if !isKept {
			return false
		}
	}
	return true
}
