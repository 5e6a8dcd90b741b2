// Package codec turns results into bytes and back, and notices what encoding/json would lose.
//
// A duplicate must get the result that the first call got, or an error. encoding/json changes some values without an
// error: it drops unexported fields, replaces invalid UTF-8, and rounds large numbers in an `any`. So the default codec
// has three checks. In them, "first" is the value that the work returned, "replay" is what its JSON decodes to, and a
// "loss" is a difference between the two that matters.
//
//   - Before the work runs, [CheckType] refuses a type of which JSON keeps nothing.
//   - [Encode] decodes what it is about to store, and compares the replay with the first value (jsoncheck.go). Two losses
//     do not show in that comparison, and are searched for in the first value: data inside an `any`, and seconds in a
//     time's zone offset (jsondropped.go). A quick check comes first, and passes most results without decoding them
//     (jsonquick.go, jsonquickmethod.go). It may pass only what the full check would, and a property test holds it to that.
//   - [Decode] refuses stored JSON that the present type would misread, as after a field was renamed (jsonread.go).
//
// All three use a cached description of how JSON treats a type (jsontype.go). jsonnumber.go compares numbers.
// A task's input is read and compared by stricter rules (input.go, inputdrop.go, inputvalue.go, inputtype.go).
package codec

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
)

// MaxResult is dedup.MaxResult.
const MaxResult = 512 << 10

// ErrNoResult is dedup.ErrNoResult. Every error from [Encode] and [Decode] is one.
var ErrNoResult = errors.New("dedup: done, but the result is not available")

// A Codec is a dedup.Codec.
type Codec interface {
	Marshal(v any) ([]byte, error)
	Unmarshal(data []byte, v any) error
}

// JSON is the default codec.
type JSON struct{}

// Marshal implements [Codec].
func (JSON) Marshal(v any) ([]byte, error) { return json.Marshal(v) }

// Unmarshal implements [Codec].
func (JSON) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

// A failure is a result that cannot be stored or read.
type failure struct{ cause error }

func failed(format string, args ...any) error { return failure{fmt.Errorf(format, args...)} }

func (f failure) Error() string   { return ErrNoResult.Error() + ": " + f.cause.Error() }
func (f failure) Unwrap() []error { return []error{ErrNoResult, f.cause} }

// Reason returns what an error from [Encode] says of the result, without its claim that the work is done.
func Reason(err error) string {
	f, _ := errors.AsType[failure](err)
	return f.cause.Error()
}

// CheckType returns an error if codec would keep nothing of any result of type T.
// That is known before the work runs, while it can still be refused.
func CheckType[T any](codec Codec) error {
	if _, isJSON := codec.(JSON); !isJSON {
		return nil
	}
	if t := jsonTypeOf(reflect.TypeFor[T]()).unkept(); t != nil {
		return fmt.Errorf("encoding/json keeps no field of %s; export its fields, or give it MarshalJSON and UnmarshalJSON", t)
	}
	return nil
}

// Encode returns the bytes to store for value. With the default codec, it fails if a replay would differ from value.
func Encode[T any](codec Codec, value *T) ([]byte, error) { return encode(codec, value, MaxResult) }

func encode[T any](codec Codec, value *T, limit int) (data []byte, err error) {
	// The work has been done, and must be recorded as done even if the codec panics.
	defer func() {
		if p := recover(); p != nil {
			data, err = nil, failed("encoding panicked: %v", p)
		}
	}()
	raw, isRaw := any(value).(*[]byte)
	_, isJSON := codec.(JSON)
	switch {
	case isRaw:
		data = *raw
	case isJSON:
		// Unmarshal uses methods with pointer receivers, as big.Int has, so Marshal must too.
		data, err = codec.Marshal(value)
	default:
		data, err = codec.Marshal(*value)
	}
	if err != nil {
		return nil, failed("encoding: %w", err)
	}
	if len(data) > limit {
		return nil, failed("it has %d bytes, and the limit is %d", len(data), limit)
	}
	if isJSON && !isRaw {
		if err := checkEncoding(value, data); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// checkEncoding returns an error if value would not come back from its JSON, data.
func checkEncoding[T any](value *T, data []byte) error {
	first := reflect.ValueOf(value).Elem()
	if !surelyReplays(first, data) {
		if err := checkFully(value, data); err != nil {
			return err
		}
	}
	if !hasZoneOffset(data) {
		return nil
	}
	if err := findShiftedTime(first, 0); err != nil {
		return failure{err}
	}
	return nil
}

// checkFully decodes data, and returns an error if that differs from value.
func checkFully[T any](value *T, data []byte) error {
	replay, err := Decode[T](JSON{}, data)
	if err != nil {
		return err
	}
	if err := checkReplay(reflect.ValueOf(value).Elem(), reflect.ValueOf(&replay).Elem()); err != nil {
		return failure{err}
	}
	return nil
}

// Decode is the reverse of [Encode]. With the default codec, it fails if T would misread data.
func Decode[T any](codec Codec, data []byte) (_ T, err error) {
	// JSON panics if it calls a method that is promoted from a nil pointer.
	defer func() {
		if p := recover(); p != nil {
			err = failed("decoding panicked: %v", p)
		}
	}()
	var value, zero T
	if raw, ok := any(&value).(*[]byte); ok {
		*raw = data
		return value, nil
	}
	// A store may hold a result of such a type, as {}, which would decode to a zero value without an error.
	if err := CheckType[T](codec); err != nil {
		return zero, failure{err}
	}
	if _, isJSON := codec.(JSON); isJSON {
		err = readJSON(data, reflect.ValueOf(&value).Elem())
	} else {
		err = codec.Unmarshal(data, &value)
	}
	if _, isLoss := errors.AsType[*loss](err); isLoss {
		return zero, failure{err}
	}
	if err != nil {
		return zero, failed("decoding: %w", err)
	}
	return value, nil
}
