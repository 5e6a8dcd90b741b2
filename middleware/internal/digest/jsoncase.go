package digest

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"
	"unicode"
	"unicode/utf8"
)

// Case variants are members of one object whose names differ only in case, and whose values differ, as in {"a":1,"A":2}.
// encoding/json fills a struct's field from the last of them, so their order counts. It did not in format version 1,
// and an object without case variants has the same digest in both versions.

// mayHaveCaseVariants compares hashes of the names, which spares an ordinary object a second sort of its members.
func (e *jsonEncoder) mayHaveCaseVariants(members []member) bool {
	if len(members) < 2 {
		return false
	}
	e.foldedNames = withRoom(e.foldedNames, len(members))
	hashes := e.foldedNames
	for _, m := range members {
		var hash uint64
		for name := e.nameOf(m); len(name) > 0; {
			var r rune
			r, name = cutFolded(name)
			hash = (hash + uint64(r)) * 1099511628211 // the prime of FNV
		}
		hashes = append(hashes, hash)
	}
	slices.Sort(hashes)
	return len(slices.Compact(hashes)) < len(members)
}

// sortIgnoringCase sorts indexes of members. It leaves the members that encoding/json takes for one in the order in which they were sent.
func (e *jsonEncoder) sortIgnoringCase(members []member, order []int) {
	slices.SortFunc(order, func(a, b int) int {
		return cmp.Or(compareFolded(e.nameOf(members[a]), e.nameOf(members[b])), a-b)
	})
}

// findCaseVariants reports whether there are any among members, whose order must be that of sortIgnoringCase.
func (e *jsonEncoder) findCaseVariants(members []member, order []int) bool {
	namesDiffer, valuesDiffer := false, false // among the members so far that share this name
	for i := 1; i < len(members); i++ {
		a, b := members[order[i-1]], members[order[i]]
		if compareFolded(e.nameOf(a), e.nameOf(b)) != 0 {
			namesDiffer, valuesDiffer = false, false
			continue
		}
		namesDiffer = namesDiffer || !bytes.Equal(e.nameOf(a), e.nameOf(b))
		valuesDiffer = valuesDiffer || !bytes.Equal(e.data[a.value:a.end], e.data[b.value:b.end])
		if namesDiffer && valuesDiffer {
			return true
		}
	}
	return false
}

// nameOf returns the text of a member's name, without the letter and the size before it.
func (e *jsonEncoder) nameOf(m member) []byte {
	sized := e.data[m.name+1 : m.value]
	_, width := binary.Uvarint(sized)
	return sized[width:]
}

func compareFolded(a, b []byte) int {
	for len(a) > 0 && len(b) > 0 {
		var ofA, ofB rune
		ofA, a = cutFolded(a)
		ofB, b = cutFolded(b)
		if ofA != ofB {
			return cmp.Compare(ofA, ofB)
		}
	}
	return cmp.Compare(len(a), len(b))
}

// cutFolded cuts the first character from text, and returns the lowest character that equals it in any case.
func cutFolded(text []byte) (folded rune, rest []byte) {
	if c := text[0]; c < utf8.RuneSelf {
		if 'a' <= c && c <= 'z' {
			c -= 'a' - 'A'
		}
		return rune(c), text[1:]
	}
	first, size := utf8.DecodeRune(text)
	folded = first
	for r := unicode.SimpleFold(first); r != first; r = unicode.SimpleFold(r) {
		folded = min(folded, r)
	}
	return folded, text[size:]
}
