package dedup

import "github.com/dedup/dedup/internal/codec"

// MaxResult is the size in bytes of the largest result that [Do] stores, once encoded.
const MaxResult = codec.MaxResult

// A Codec turns the results of [Do] and [Step] into bytes and back. It must be safe for
// concurrent use. A result of type []byte is stored as it is.
//
// Do checks that a result comes back from the default codec, encoding/json, and that none
// of its fields has been renamed since it was stored. It takes any other codec at its word.
type Codec interface {
	// Marshal is given the result.
	Marshal(v any) ([]byte, error)
	// Unmarshal is given a pointer to a zero result.
	Unmarshal(data []byte, v any) error
}
