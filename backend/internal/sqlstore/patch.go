package sqlstore

import (
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

// A database writes a row's whole value in any case. A [storekit.Patch] spares it the network, and the comparison of the old value.

// PatchFrom is the [storekit.Config.PatchFrom] of a database.
const PatchFrom = 4 << 10

// A Segment is a part of a patched value: some bytes of the old value, and then some new ones.
type Segment struct {
	Start, Length int // as SUBSTRING takes them, so the first byte is 1
	Insert        []byte
}

// SegmentsOf returns what follows the new head after a Swap that has a patch. No Insert is nil, which would be NULL.
func SegmentsOf(op *storekit.Op) []Segment {
	segments := make([]Segment, 0, len(op.Patch.Edits)+1)
	at := len(op.Old)
	for _, edit := range op.Patch.Edits {
		segments = append(segments, Segment{at + 1, edit.Offset - at, notNil(edit.Insert)})
		at = edit.Offset + edit.Remove
	}
	return append(segments, Segment{at + 1, backend.MaxValue, []byte{}})
}

func notNil(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}
