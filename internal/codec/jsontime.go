package codec

import (
	"cmp"
	"fmt"
	"reflect"
	"time"
)

// hasZoneOffset reports whether a string in the JSON ends as a time outside UTC does, as in +02:00.
// It is much cheaper than findShiftedTime, which has nothing to find otherwise.
func hasZoneOffset(data []byte) bool {
	for i := range len(data) - len("+02:00") {
		if data[i+3] == ':' && data[i+6] == '"' && (data[i] == '+' || data[i] == '-') {
			return true
		}
	}
	return false
}

// findShiftedTime returns a loss if v holds a time whose offset from UTC has seconds, as it has for
// old dates in many zones. JSON leaves those seconds out, so the replay would be another instant.
func findShiftedTime(v reflect.Value, depth int) error {
	if depth++; depth > maxCheckDepth {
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
			t, isTime := timeIn(value)
			isOmitted := isTime && field.omitZero && t.IsZero()
			if field.dropped || isOmitted {
				continue
			}
			if err := findShiftedTime(value, depth); err != nil {
				return within("."+field.Name, err)
			}
		}
	}
	return nil
}

func timeIn(v reflect.Value) (_ time.Time, isTime bool) {
	if v.Type() != timeType || !v.CanInterface() {
		return time.Time{}, false
	}
	return reflect.TypeAssert[time.Time](v)
}
