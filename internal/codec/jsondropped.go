package codec

import (
	"fmt"
	"reflect"
	"unicode/utf8"

	"github.com/dedup/dedup/internal/marshaler"
)

// findDropped returns a loss if JSON leaves out a part of v that is not empty, or rounds an integer.
// It is for what an `any` holds: that comes back as maps and slices, with no field to compare.
func findDropped(v reflect.Value, depth int) error {
	if depth++; depth > maxCheckDepth {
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
			if err == nil && !key.CanInt() && !key.CanUint() { // JSON quotes such a key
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
