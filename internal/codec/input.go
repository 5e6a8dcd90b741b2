package codec

import (
	"bytes"
	"errors"
	"reflect"
	"strings"
)

// A result that has lost a field is only shown to a duplicate. An input that has lost one is acted on, as when an old
// process pays without the discount that a new one has accepted. So a type may drop only those parts of an input that are zero.

// MaxInput is the size in bytes of the largest input of a task, once encoded.
const MaxInput = 64 << 10

// An Input is a task's input, ready to be stored.
type Input[T any] struct {
	Data       []byte
	NeedsZeros bool // see [DecodeInput]

	codec   Codec
	decoded *T // nil unless EncodeInput had to decode Data
}

// Value returns the input as each attempt will get it.
func (in Input[T]) Value() (T, error) {
	if in.decoded != nil {
		return *in.decoded, nil
	}
	return DecodeInput[T](in.codec, in.Data, in.NeedsZeros)
}

// EncodeInput is [Encode] for a task's input, and fails unless the input can be read again. Its errors are not an ErrNoResult.
//
// It decodes the input only if the type leaves a doubt. That takes five times as long
// as encoding, and the retry of a task that has ended has no use for the value.
func EncodeInput[T any](codec Codec, value *T) (in Input[T], err error) {
	in.codec = codec
	in.Data, err = encode(codec, value, MaxInput)
	if err != nil {
		return in, aboutInput(err)
	}
	_, isJSON := codec.(JSON)
	if isJSON && inputTypeOf(reflect.TypeFor[T]()).alwaysComesBack {
		return in, nil
	}
	decoded, err := DecodeInput[T](codec, in.Data, false)
	in.decoded = &decoded
	if err != nil || !isJSON {
		return in, err
	}
	if err := new(valueWalk).findUnequal(reflect.ValueOf(value).Elem(), reflect.ValueOf(in.decoded).Elem()); err != nil {
		return in, aboutInput(err)
	}
	in.NeedsZeros = needsZeros(decoded)
	if in.NeedsZeros {
		_, err = DecodeInput[T](codec, in.Data, true)
	}
	return in, err
}

// DecodeInput is the reverse of [EncodeInput]. With the default codec, it fails if T would drop a part of data
// that is not zero, or with needsZeros any part but a null. The value shares no memory with data.
func DecodeInput[T any](codec Codec, data []byte, needsZeros bool) (T, error) {
	var zero T
	_, isJSON := codec.(JSON)
	if isJSON {
		codec = inputJSON{needsZeros: needsZeros}
	}
	value, err := Decode[T](codec, bytes.Clone(data))
	if err != nil {
		return zero, aboutInput(err)
	}
	return value, nil
}

// aboutInput keeps only the text of an error about a result, so that nothing in it is taken for a task's outcome.
func aboutInput(err error) error {
	if l, isLoss := errors.AsType[*loss](err); isLoss {
		return errors.New("input" + l.path + " " + strings.TrimSuffix(l.reason, orTagIt))
	}
	return errors.New(Reason(err))
}

// SameInput reports whether two values from [DecodeInput] are equal. An empty slice or map equals a nil one.
func SameInput[T any](codec Codec, a, b T) bool {
	if reflect.DeepEqual(a, b) {
		return true
	}
	if needsZeros(a) != needsZeros(b) {
		return false
	}
	// Equal values may differ inside, as two times do in the pointers to their zones.
	encodedA, errA := encode(codec, &a, MaxResult)
	encodedB, errB := encode(codec, &b, MaxResult)
	if errA != nil || errB != nil {
		return false
	}
	_, isRaw := any(a).([]byte)
	if _, isJSON := codec.(JSON); !isJSON || isRaw {
		return bytes.Equal(encodedA, encodedB)
	}
	return reflect.DeepEqual(withEmptyAsNull(parseJSON(encodedA)), withEmptyAsNull(parseJSON(encodedB)))
}

// withEmptyAsNull replaces each empty array and object in parsed JSON.
func withEmptyAsNull(v any) any {
	switch v := v.(type) {
	case []any:
		if len(v) == 0 {
			return nil
		}
		for i, item := range v {
			v[i] = withEmptyAsNull(item)
		}
	case map[string]any:
		if len(v) == 0 {
			return nil
		}
		for name, member := range v {
			v[name] = withEmptyAsNull(member)
		}
	}
	return v
}
