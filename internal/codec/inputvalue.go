package codec

import (
	"bytes"
	"reflect"

	"github.com/dedup/dedup/internal/marshaler"
)

// This file looks at an input as a Go value, for what its JSON does not show.

// A valueWalk goes through one input.
type valueWalk struct{ seen map[reference]bool }

// A reference identifies what a pointer, a map or a slice refers to.
type reference struct {
	to      reflect.Type
	address uintptr
	length  int
}

// enter reports whether v holds something that the walk has not come to before. A marshaler may hide a cycle from JSON.
func (w *valueWalk) enter(v reflect.Value) bool {
	if !v.IsValid() || marshaler.IsEmpty(v) {
		return false
	}
	ref := reference{to: v.Type()}
	switch v.Kind() {
	case reflect.Pointer:
		ref.address = v.Pointer()
	case reflect.Map, reflect.Slice:
		ref.address = v.Pointer()
		ref.length = v.Len()
	default:
		return true
	}
	if w.seen[ref] {
		return false
	}
	if w.seen == nil {
		w.seen = map[reference]bool{}
	}
	w.seen[ref] = true
	return true
}

// findUnequal is given an input that has passed the checks of a result, and what it decodes to. It returns a loss
// for the differences that a result may have and an input may not, since even the first attempt would get them.
func (w *valueWalk) findUnequal(first, replay reflect.Value) error {
	if !inputTypeOf(first.Type()).mayDiffer {
		return nil
	}
	isNew := w.enter(first)
	// The own marshaler of a struct or a map mostly keeps each part in its place. That of a list may reorder the items.
	isList := first.Kind() == reflect.Slice || first.Kind() == reflect.Array
	if !isNew || isList && jsonTypeOf(first.Type()).ownMarshaler {
		return nil
	}
	switch first.Kind() {
	case reflect.Interface:
		if replay.IsNil() || first.Elem().Type() != replay.Elem().Type() {
			return &loss{reason: "is in an interface, and would come back as another type, as an int does as a float64; give it a type of its own"}
		}
		return w.findUnequal(first.Elem(), replay.Elem())
	case reflect.Pointer:
		return w.findUnequal(first.Elem(), elemOrZero(replay))
	case reflect.Slice, reflect.Array:
		for i := 0; i < min(first.Len(), replay.Len()) && !isBytes(first); i++ {
			if err := w.findUnequal(first.Index(i), replay.Index(i)); err != nil {
				return within("[]", err)
			}
		}
	case reflect.Map:
		for key, item := range first.Seq2() {
			replayed := replay.MapIndex(key)
			if !replayed.IsValid() {
				continue // The key has a marshaler, and is equivalent but not ==.
			}
			if err := w.findUnequal(item, replayed); err != nil {
				return within("[key]", err)
			}
		}
	case reflect.Struct:
		return w.findUnequalField(first, replay)
	}
	return nil
}

func (w *valueWalk) findUnequalField(first, replay reflect.Value) error {
	for _, field := range inputTypeOf(first.Type()).fields {
		part, replayed := first.Field(field.index), replay.Field(field.index)
		var err error
		switch {
		case field.isBookkeeping || marshaler.IsEmpty(part):
		case !field.isTaggedOut:
			err = w.findUnequal(part, replayed)
		case marshaler.IsEmpty(replayed):
			err = &loss{reason: "is tagged `json:\"-\"`, so the task would get it empty"}
		}
		if err != nil {
			return within("."+field.name, err)
		}
	}
	return nil
}

// needsZeros reports whether a value from [DecodeInput] has a part that is set, but whose JSON looks like that of one which
// is not: a pointer to false, or a map whose values are zero. A type that lacks the part cannot tell, so this is stored with the input.
func needsZeros[T any](value T) bool {
	return new(valueWalk).hasSetZero(reflect.Indirect(reflect.ValueOf(value)))
}

func (w *valueWalk) hasSetZero(v reflect.Value) bool {
	if !v.IsValid() || !inputTypeOf(v.Type()).mayHaveSetZero {
		return false
	}
	isNew := w.enter(v)
	if !isNew {
		return false
	}
	// A nullable type, such as pgtype.Bool, writes null when it is not set, and false when it is set to that.
	if jsonTypeOf(v.Type()).ownMarshaler && v.CanInterface() {
		data := jsonOf(v)
		if string(data) == "null" {
			return false
		}
		if startsLikeZero(data) && isZeroJSON(parseJSON(data)) {
			return true
		}
	}
	isOrHasZero := func(part reflect.Value) bool { return marshaler.IsEmpty(part) || w.hasSetZero(part) }
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return isOrHasZero(v.Elem())
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			if isOrHasZero(entry.Value()) {
				return true
			}
		}
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && !isBytes(v); i++ {
			if w.hasSetZero(v.Index(i)) {
				return true
			}
		}
	case reflect.Struct:
		for _, field := range inputTypeOf(v.Type()).fields {
			if !field.isTaggedOut && w.hasSetZero(v.Field(field.index)) {
				return true
			}
		}
	}
	return false
}

// startsLikeZero reports whether data may be JSON that [isZeroJSON] accepts. It spares most numbers and texts from being parsed.
func startsLikeZero(data []byte) bool {
	data = bytes.TrimPrefix(data, []byte(`"`))
	return len(data) > 0 && bytes.ContainsAny(data[:1], `"0f[{\`)
}
