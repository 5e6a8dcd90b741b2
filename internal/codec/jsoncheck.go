package codec

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"unicode/utf8"

	"github.com/dedup/dedup/internal/marshaler"
)

// encoding/json loses some values without an error. So that no duplicate gets such a value,
// the full check decodes what Encode is about to store, and this file compares the two.
//
// reflect.DeepEqual would refuse many results that replay well, so these differences pass:
//   - a field that is tagged `json:"-"`, shadowed by a shallower one, a mutex, or protobuf's bookkeeping;
//   - nil for an empty slice or map, or for a pointer to a zero value, and the reverse;
//   - whatever a type with its own marshaler does, if it encodes the same again;
//   - other Go types within an `any`, if they encode the same again and no field was dropped.

// A loss says which part of a result would not replay. It quotes no value and no map key,
// since it goes to the log.
type loss struct{ path, reason string }

func (l *loss) Error() string { return "result" + l.path + " " + l.reason }

func changed() error {
	return &loss{reason: "would not be the same after encoding/json has written and read it"}
}

// within prepends a field or an index to the path of a loss, as the recursion returns.
func within(step string, err error) error {
	const maxPath = 200
	if l, ok := errors.AsType[*loss](err); ok {
		l.path = step + l.path
		if len(l.path) > maxPath {
			l.path = l.path[:maxPath] + "..."
		}
	}
	return err
}

// maxCheckDepth stops the check in a cycle that a marshaler has hidden from JSON. It leaves
// room for a pointer, a struct and a slice at each of the 10,000 levels that JSON decodes.
const maxCheckDepth = 30_000

// checkReplay returns a loss if replay differs from first, which has the same type.
func checkReplay(first, replay reflect.Value) (err error) {
	// A marshaler may rely on a field that the replay lacks.
	defer func() {
		if p := recover(); p != nil {
			err = &loss{reason: fmt.Sprint("panicked when it was encoded again: ", p)}
		}
	}()
	return compareReplay(first, replay, 0)
}

func compareReplay(first, replay reflect.Value, depth int) error {
	depth++
	if depth > maxCheckDepth {
		return &loss{reason: "is cyclic"}
	}
	if marshaler.IsEmpty(first) && marshaler.IsEmpty(replay) {
		return nil
	}
	// A type with its own marshaler is compared by its encoding, and not field by field. For a pointer to such
	// a type, the pointer itself is encoded, since a value that is written as null replays as a nil pointer.
	t := first.Type()
	byEncoding := jsonTypeOf(marshaler.Pointee(t)).ownMarshaler || t == jsonNumberType
	if !byEncoding {
		if err := compareParts(first, replay, depth); err != nil {
			return err
		}
	}
	// A marshaler that is promoted from an embedded field may write fields that compareParts has skipped.
	if (byEncoding || jsonTypeOf(t).marshaler != nil) && !encodeAlike(first, replay) {
		return changed()
	}
	return nil
}

func compareParts(first, replay reflect.Value, depth int) error {
	switch first.Kind() {
	case reflect.Pointer:
		return compareReplay(elemOrZero(first), elemOrZero(replay), depth)
	case reflect.Interface:
		if err := findDropped(first, depth); err != nil {
			return err
		}
		if !encodeAlike(first, replay) {
			return changed()
		}
		return nil
	case reflect.Struct:
		return compareStructs(first, replay, depth)
	case reflect.Slice, reflect.Array:
		return compareLists(first, replay, depth)
	case reflect.Map:
		return compareMaps(first, replay, depth)
	}
	if first.Comparable() && first.Equal(replay) {
		return nil
	}
	if first.Kind() == reflect.String && !utf8.ValidString(first.String()) {
		return notUTF8()
	}
	return changed()
}

func notUTF8() error { return &loss{reason: "is not valid UTF-8; use a []byte"} }

func elemOrZero(pointer reflect.Value) reflect.Value {
	if pointer.IsNil() {
		return reflect.Zero(pointer.Type().Elem())
	}
	return pointer.Elem()
}

func compareStructs(first, replay reflect.Value, depth int) error {
	for _, field := range jsonTypeOf(first.Type()).comparedFields() {
		if err := compareField(field, field.in(first), field.in(replay), depth); err != nil {
			return within("."+field.Name, err)
		}
	}
	return nil
}

func compareField(field jsonField, first, replay reflect.Value, depth int) error {
	switch {
	case field.unexported && marshaler.IsEmpty(first):
		return nil
	case field.unexported && marshaler.IsEmpty(replay):
		return notExported(field)
	case !field.dropped && field.omitsTime(first):
		return nil
	}
	// An unexported field that gets here has been filled by an unmarshaler.
	return compareReplay(first, replay, depth)
}

// orTagIt is advice for a result, and not for an input.
const orTagIt = ", or tag it `json:\"-\"`"

func notExported(field jsonField) error {
	return &loss{reason: fmt.Sprintf("is not exported, so encoding/json leaves it out of a %s; "+
		"export it"+orTagIt, field.owner)}
}

func compareLists(first, replay reflect.Value, depth int) error {
	if first.Len() != replay.Len() {
		return changed()
	}
	if isBytes(first) && bytes.Equal(first.Bytes(), replay.Bytes()) {
		return nil
	}
	for i := range first.Len() {
		if err := compareReplay(first.Index(i), replay.Index(i), depth); err != nil {
			return within(fmt.Sprintf("[%d]", i), err)
		}
	}
	return nil
}

func isBytes(v reflect.Value) bool {
	return v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8
}

func compareMaps(first, replay reflect.Value, depth int) error {
	lostKey := func() error { return &loss{reason: "has a key that encoding/json would change or drop"} }
	if first.Len() != replay.Len() {
		return lostKey()
	}
	find := replay.MapIndex
	if key := first.Type().Key(); key.Kind() != reflect.String && jsonTypeOf(key).ownMarshaler {
		// A key with a marshaler, such as a time, may come back equivalent but not ==, so it is looked up by its text.
		// String keys are exempt, since JSON writes them as they are, whatever methods they have.
		byText := map[string]reflect.Value{}
		for key, value := range replay.Seq2() {
			byText[string(jsonOf(key))] = value
		}
		find = func(key reflect.Value) reflect.Value { return byText[string(jsonOf(key))] }
	}
	for key, value := range first.Seq2() {
		replayed := find(key)
		if !replayed.IsValid() {
			return lostKey()
		}
		if err := compareReplay(value, replayed, depth); err != nil {
			return within("[key]", err)
		}
	}
	return nil
}

// encodeAlike reports whether first and replay stand for the same JSON value.
func encodeAlike(first, replay reflect.Value) bool {
	if !first.CanInterface() || !replay.CanInterface() {
		// This is an embedded struct of an unexported type, whose methods reflection cannot call. If JSON has
		// used its marshaler, that method is promoted to the enclosing struct, which is compared too.
		return first.IsZero() || !replay.IsZero()
	}
	if reflect.DeepEqual(first.Interface(), replay.Interface()) {
		return true
	}
	a, b := jsonOf(first), jsonOf(replay)
	if a == nil || b == nil {
		return false
	}
	// The bytes may differ only in the order of members, as when a struct in an `any` comes back as a map.
	return bytes.Equal(a, b) || sameJSON(parseJSON(a), parseJSON(b)) || encodingVaries(first, a)
}

// encodingVaries reports whether v sometimes encodes to something other than data, as it does if a marshaler ranges
// over a map or reads the clock. A replay that encodes differently is then no sign of a loss.
func encodingVaries(v reflect.Value, data []byte) bool {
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

// jsonOf encodes v through a pointer, so that methods with pointer receivers are used too. It returns nil if that fails.
func jsonOf(v reflect.Value) []byte {
	data, _ := json.Marshal(pointerTo(v))
	return data
}

// pointerTo returns a pointer to v, or to a copy if v has no address.
func pointerTo(v reflect.Value) any {
	if v.CanAddr() {
		return v.Addr().Interface()
	}
	pointer := reflect.New(v.Type())
	pointer.Elem().Set(v)
	return pointer.Interface()
}

// parseJSON decodes data, which json.Marshal has written, and keeps every digit of its numbers.
func parseJSON(data []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return err // to sameJSON, this differs from every value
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
		return ok && (a == b || sameNumber(string(a), string(b)) || isFloatWrittenAs(string(a), string(b)))
	}
	return a == b
}
