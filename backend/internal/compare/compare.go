// Package compare holds an operation against the value that a store has found, for the stores that do so in Go.
// It follows the rule of [storekit.Patch], under which an operation has only the heads of its values.
package compare

import (
	"bytes"

	"github.com/dedup/dedup/backend/storekit"
)

// Matches reports whether value is the one that op names as its old value. For a Create that is nil.
func Matches(op *storekit.Op, value []byte) bool {
	if op.Patch != nil {
		return bytes.HasPrefix(value, op.Old)
	}
	return bytes.Equal(value, op.Old)
}

// AnswerOf returns the answer to an op that has not written, and has found value.
func AnswerOf(op *storekit.Op, value []byte) []byte {
	if op.Patch != nil && op.Kind == storekit.Swap && bytes.HasPrefix(value, op.Value) {
		return op.Value // An earlier try has made the patch.
	}
	return value
}
