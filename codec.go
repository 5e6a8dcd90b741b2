package dedup

import (
	"encoding/json"
	"fmt"
)

// MaxResult is the size in bytes of the largest result that [Do] stores, once encoded.
const MaxResult = 512 << 10

// A Codec turns the results of [Do] into bytes and back. It must be safe for
// concurrent use. A result of type []byte is stored as it is.
type Codec interface {
	// Marshal is given the result.
	Marshal(v any) ([]byte, error)
	// Unmarshal is given a pointer to a zero result.
	Unmarshal(data []byte, v any) error
}

type jsonCodec struct{}

func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func encodeResult[T any](codec Codec, value *T) (data []byte, err error) {
	// The work has been done, and must be marked so whatever the codec does.
	defer func() {
		if p := recover(); p != nil {
			data, err = nil, fmt.Errorf("%w: encoding panicked: %v", ErrNoResult, p)
		}
	}()
	if raw, ok := any(value).(*[]byte); ok {
		data = *raw
	} else if _, isJSON := codec.(jsonCodec); isJSON {
		// Unmarshal uses methods with pointer receivers, as big.Int has, so Marshal must too.
		data, err = codec.Marshal(value)
	} else {
		data, err = codec.Marshal(*value)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: encoding: %w", ErrNoResult, err)
	}
	if len(data) > MaxResult {
		return nil, fmt.Errorf("%w: it has %d bytes, and the limit is %d", ErrNoResult, len(data), MaxResult)
	}
	return data, nil
}

func decodeResult[T any](codec Codec, data []byte) (T, error) {
	var value, zero T
	if raw, ok := any(&value).(*[]byte); ok {
		*raw = data
	} else if err := codec.Unmarshal(data, &value); err != nil {
		return zero, fmt.Errorf("%w: decoding: %w", ErrNoResult, err)
	}
	return value, nil
}
