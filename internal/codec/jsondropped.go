package codec

import (
	"bytes"
	"cmp"
	"fmt"
	"reflect"
	"time"
	"unicode/utf8"

	"github.com/dedup/dedup/internal/marshaler"
)

// This file searches a result for the losses that a comparison with its replay would not show.

// findDropped returns a loss if JSON leaves out a part of v that is not empty, or rounds an integer.
// It is for the value in an `any`, which replays as maps and slices, and so cannot be compared field by field.
func findDropped(v reflect.Value, depth int) error {
	depth++
	if depth > maxCheckDepth {
		return &loss{reason: "is cyclic"}
	}
	if !v.IsValid() || isBytes(v) {
		return nil
	}
	// JSON calls a method with a pointer receiver only if it has the value's address.
	if m := jsonTypeOf(v.Type()).marshaler; m != nil && (v.CanAddr() || v.Type().Implements(m.Interface)) {
		return findDroppedByMethod(m, v)
	}
	if (v.CanInt() && !fitsFloat(v.Int())) || (v.CanUint() && !fitsFloat(v.Uint())) {
		return rounded()
	}
	switch v.Kind() {
	case reflect.String:
		if v.Type() == jsonNumberType && hasNumber([]byte(v.String()), isInexactInteger) {
			return rounded()
		}
		if !utf8.ValidString(v.String()) {
			return notUTF8()
		}
	case reflect.Pointer, reflect.Interface:
		return findDropped(v.Elem(), depth)
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			if err := findDropped(v.Index(i), depth); err != nil {
				return within(fmt.Sprintf("[%d]", i), err)
			}
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			err := findDropped(value, depth)
			if err == nil && !key.CanInt() && !key.CanUint() { // JSON quotes an integer key, which so keeps its digits
				err = findDropped(key, depth)
			}
			if err != nil {
				return within("[key]", err)
			}
		}
	case reflect.Struct:
		return findDroppedField(v, depth)
	}
	return nil
}

// findDroppedByMethod is findDropped for a value that JSON encodes with the marshaler m.
func findDroppedByMethod(m *marshaler.Method, v reflect.Value) error {
	if m == marshaler.JSON && v.CanInterface() && hasNumber(jsonOf(v), isInexactInteger) {
		return rounded()
	}
	return m.CheckBypassed(v, func(field reflect.StructField, value reflect.Value) error {
		if isLeftOut(field) || marshaler.IsEmpty(value) {
			return nil
		}
		return &loss{"." + field.Name, "is left out by the method of an embedded field"}
	})
}

func findDroppedField(v reflect.Value, depth int) error {
	for _, field := range jsonTypeOf(v.Type()).fields {
		var err error
		switch value := field.in(v); {
		case marshaler.IsEmpty(value):
			continue
		case field.unexported:
			err = notExported(field)
		case field.dropped:
			err = &loss{reason: "is left out by encoding/json, since it clashes with another field"}
		case field.quoted && marshaler.Pointee(field.Type).Kind() != reflect.String:
			continue // a number in quotes keeps its digits
		default:
			err = findDropped(value, depth)
		}
		if err != nil {
			return within("."+field.Name, err)
		}
	}
	return nil
}

// hasZoneOffset reports whether a string in the JSON ends in a zone offset, such as +02:00.
// If none does, the much slower findShiftedTime has nothing to find.
func hasZoneOffset(data []byte) bool {
	for _, sign := range []byte("+-") {
		for rest := data; ; {
			i := bytes.IndexByte(rest, sign)
			if i < 0 {
				break
			}
			rest = rest[i+1:]
			if len(rest) >= len(`02:00"`) && rest[2] == ':' && rest[5] == '"' {
				return true
			}
		}
	}
	return false
}

// findShiftedTime returns a loss if v holds a time whose offset from UTC has seconds, as it has for
// old dates in many zones. JSON leaves those seconds out, so the replay would be another instant.
func findShiftedTime(v reflect.Value, depth int) error {
	depth++
	if depth > maxCheckDepth {
		return &loss{reason: "is cyclic"}
	}
	if !v.IsValid() {
		return nil
	}
	if t, isTime := timeIn(v); isTime {
		if _, offset := t.Zone(); offset%60 != 0 {
			return &loss{reason: "has a zone whose offset has seconds, which encoding/json drops; use UTC"}
		}
		return nil
	}
	j := jsonTypeOf(v.Type())
	if j.ownMarshaler || !j.mayHoldTime() {
		return nil
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return findShiftedTime(v.Elem(), depth)
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			if err := findShiftedTime(v.Index(i), depth); err != nil {
				return within(fmt.Sprintf("[%d]", i), err)
			}
		}
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			if err := cmp.Or(findShiftedTime(entry.Key(), depth), findShiftedTime(entry.Value(), depth)); err != nil {
				return within("[key]", err)
			}
		}
	case reflect.Struct:
		for _, field := range j.comparedFields() {
			value := field.in(v)
			if field.dropped || field.omitsTime(value) {
				continue
			}
			if err := findShiftedTime(value, depth); err != nil {
				return within("."+field.Name, err)
			}
		}
	}
	return nil
}

// omitsTime reports whether v, the value of f, is or points to a zero time that JSON leaves out. That is no loss, in any zone.
func (f *jsonField) omitsTime(v reflect.Value) bool {
	if !f.omitZero || v.IsZero() {
		return false
	}
	t, isTime := timeIn(reflect.Indirect(v))
	return isTime && t.IsZero()
}

func timeIn(v reflect.Value) (_ time.Time, isTime bool) {
	if v.Type() != timeType || !v.CanInterface() {
		return time.Time{}, false
	}
	return reflect.TypeAssert[time.Time](v)
}
