// Package patch says how one stored value differs from the next, so that a store can change a large value without being sent all of it.
//
// A writer keeps its value in [Pieces], and two versions share the pieces that they have in common. So neither
// a new version nor the [Patch] that leads to it copies the bytes that stay the same.
//
// The first piece is the head. It has the same size in all versions, and the writer sees to it that no two
// versions have the same head. So a store that has compared the head has compared the value.
package patch

import (
	"bytes"
	"slices"
)

// Pieces are a value, cut up. Nobody changes them once they are made. A store may keep them,
// and counts only their length, so a piece should not be a small part of a large array.
type Pieces [][]byte

// Head returns the first piece.
func (p Pieces) Head() []byte { return p[0] }

// Size returns the size of the value in bytes.
func (p Pieces) Size() (size int) {
	for _, piece := range p {
		size += len(piece)
	}
	return size
}

// Join returns the value, which nobody may change.
func (p Pieces) Join() []byte {
	if len(p) == 1 {
		return p[0]
	}
	return bytes.Join(p, nil)
}

// Equal reports whether the pieces make up value.
func (p Pieces) Equal(value []byte) bool {
	for _, piece := range p {
		if !bytes.HasPrefix(value, piece) {
			return false
		}
		value = value[len(piece):]
	}
	return len(value) == 0
}

// An Edit puts Insert in the place of the Remove bytes that start at Offset.
type Edit struct {
	Offset, Remove int
	Insert         []byte
}

// A Patch leads from one version of a value to another.
type Patch struct {
	// Edits change what follows the head. They are in ascending order and do not overlap, and their offsets are those of the old value.
	Edits []Edit

	from, to Pieces
}

// Between returns the patch that leads from one value to another, or to none if to is nil.
func Between(from, to Pieces) *Patch {
	p := &Patch{from: from, to: to}
	if to != nil {
		p.Edits = editsBetween(from[1:], to[1:], len(from.Head()))
	}
	return p
}

// Values returns the arguments of [Between]. It is no method, since package storekit shows those to other people's stores.
func Values(p *Patch) (from, to Pieces) { return p.from, p.to }

// editsBetween keeps each piece of from that it finds again in to, in order. offset is where from starts in its value.
// To compare a shared piece with itself costs nothing, since bytes.Equal looks at the addresses first.
func editsBetween(from, to Pieces, offset int) (edits []Edit) {
	for len(from) > 0 || len(to) > 0 {
		removed, inserted := nextCommon(from, to)
		if removed > 0 || inserted > 0 {
			edit := Edit{Offset: offset, Remove: from[:removed].Size(), Insert: to[:inserted].Join()}
			edits = append(edits, edit)
			offset += edit.Remove
			from, to = from[removed:], to[inserted:]
		}
		for len(from) > 0 && len(to) > 0 && bytes.Equal(from[0], to[0]) {
			offset += len(from[0])
			from, to = from[1:], to[1:]
		}
	}
	return edits
}

// nextCommon returns the indexes of the first piece of to that from has too, or the lengths of both if there is none.
func nextCommon(from, to Pieces) (inFrom, inTo int) {
	for inTo, wanted := range to {
		inFrom := slices.IndexFunc(from, func(piece []byte) bool { return bytes.Equal(piece, wanted) })
		if inFrom >= 0 {
			return inFrom, inTo
		}
	}
	return len(from), len(to)
}

// Apply turns the old value into the new one, in place if there is room.
func (p *Patch) Apply(value []byte) []byte {
	copy(value, p.to.Head())
	for _, edit := range slices.Backward(p.Edits) {
		value = slices.Replace(value, edit.Offset, edit.Offset+edit.Remove, edit.Insert...)
	}
	return value
}
