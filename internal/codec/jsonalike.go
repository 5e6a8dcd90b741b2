package codec

import (
	"bytes"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
)

// encodeAlike reports whether first and replay stand for the same JSON value.
func encodeAlike(first, replay reflect.Value) bool {
	if !first.CanInterface() || !replay.CanInterface() {
		// Reflection calls no method of an embedded struct whose type is unexported. If
		// JSON has used the method, the struct around this one has it too, and is compared.
		return first.IsZero() || !replay.IsZero()
	}
	if reflect.DeepEqual(first.Interface(), replay.Interface()) {
		return true
	}
	a, b := jsonOf(first), jsonOf(replay)
	if a == nil || b == nil {
		return false
	}
	// A map has its members in another order than the struct that it was decoded from.
	return bytes.Equal(a, b) || sameJSON(parseJSON(a), parseJSON(b)) || varies(first, a)
}

// varies reports whether v has other encodings than data, as it does if a marshaler ranges
// over a map or reads the clock. A replay that encodes differently then shows no loss.
func varies(v reflect.Value, data []byte) bool {
	// A small map has the same order seven times in eight, so one try is not enough.
	// A large value gets fewer, to bound the cost.
	const maxTries = 100
	for range min(maxTries, 1+MaxResult/len(data)) {
		if !bytes.Equal(data, jsonOf(v)) {
			return true
		}
	}
	return false
}

// jsonOf encodes v with the methods of both receivers. It returns nil if that fails.
func jsonOf(v reflect.Value) []byte {
	pointer := reflect.New(v.Type())
	pointer.Elem().Set(v)
	data, _ := json.Marshal(pointer.Interface())
	return data
}

// parseJSON keeps every digit of the numbers in data, which json.Marshal has written.
func parseJSON(data []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return err // which is the same as nothing else
	}
	return value
}

func sameJSON(a, b any) bool {
	switch a := a.(type) {
	case map[string]any:
		b, ok := b.(map[string]any)
		return ok && maps.EqualFunc(a, b, sameJSON)
	case []any:
		b, ok := b.([]any)
		return ok && slices.EqualFunc(a, b, sameJSON)
	case json.Number:
		b, ok := b.(json.Number)
		return ok && (a == b || sameNumber(string(a), string(b)) || becomes(string(a), string(b)))
	}
	return a == b
}
