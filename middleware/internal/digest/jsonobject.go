package digest

import (
	"bytes"
	"cmp"
	"slices"
)

// A member says where its name and its value stand in the encoder's data.
type member struct{ name, value, end int }

func (e *jsonEncoder) encodedName(m member) []byte { return e.data[m.name:m.value] }

// closeObject replaces the members of the innermost object with their hash, so
// that deep nesting is not copied once for each level.
func (e *jsonEncoder) closeObject() {
	innermost := len(e.objects) - 1
	firstMember := e.objects[innermost]
	members := e.members[firstMember:]
	e.members = e.members[:firstMember]
	e.objects = e.objects[:innermost]

	// Each member ends where the next one starts.
	start := len(e.data)
	for i := len(members) - 1; i >= 0; i-- {
		members[i].end = start
		start = members[i].name
	}
	order, hasCaseVariants := e.orderOf(members)

	// A write to the hash costs more than a copy of a small member, so those are gathered first.
	e.hash.Reset()
	gathered := e.gathered[:0]
	if hasCaseVariants {
		e.hasCaseVariants = true
		gathered = append(gathered, 'c') // no name starts with this letter
	}
	for _, i := range order {
		encoded := e.data[members[i].name:members[i].end]
		if len(encoded) <= cap(gathered)-len(gathered) {
			gathered = append(gathered, encoded...)
			continue
		}
		e.hash.Write(gathered)
		e.hash.Write(encoded)
		gathered = gathered[:0]
	}
	e.hash.Write(gathered)
	e.data = e.hash.Sum(append(e.data[:start], '{'))
}

// orderOf returns the indexes of members, in the order in which they are hashed.
func (e *jsonEncoder) orderOf(members []member) (order []int, hasCaseVariants bool) {
	recent := &e.shapes[(len(members)+len(e.objects))%len(e.shapes)]
	if e.hasShape(members, recent) {
		return recent.order, false
	}
	e.order = withRoom(e.order, len(members))
	for i := range members {
		e.order = append(e.order, i)
	}
	mayHaveCaseVariants := !e.ignoresCaseVariants && e.mayHaveCaseVariants(members)
	if mayHaveCaseVariants {
		e.sortIgnoringCase(members, e.order)
		if e.findCaseVariants(members, e.order) {
			return e.order, true
		}
	}
	// Of two members with one name, the order decides which a handler gets.
	slices.SortFunc(e.order, func(a, b int) int {
		return cmp.Or(bytes.Compare(e.encodedName(members[a]), e.encodedName(members[b])), a-b)
	})
	if !mayHaveCaseVariants { // otherwise the order depends on the values too
		e.noteShape(members, recent)
	}
	return e.order, false
}

// A shape is the names of a recent object. The objects of a list mostly have the same names in the same order,
// and then only the first of them is sorted and searched for case variants.
type shape struct {
	names []byte // encoded, in the order in which they were sent
	order []int
}

// maxShapeSize limits the names of a shape, in bytes, so that shapes take little memory whatever the text.
const maxShapeSize = 1024

func (e *jsonEncoder) hasShape(members []member, s *shape) bool {
	if len(members) != len(s.order) {
		return false
	}
	names := s.names
	for _, m := range members {
		// An encoded name begins with its size, so it cannot match a part of another.
		var isSame bool
		names, isSame = bytes.CutPrefix(names, e.encodedName(m))
		if !isSame {
			return false
		}
	}
	return true
}

// noteShape puts the names of members in s, with e.order.
func (e *jsonEncoder) noteShape(members []member, s *shape) {
	size := 0
	for _, m := range members {
		size += len(e.encodedName(m))
	}
	if size > maxShapeSize {
		return
	}
	s.order = append(withRoom(s.order, len(members)), e.order...)
	s.names = withRoom(s.names, size)
	for _, m := range members {
		s.names = append(s.names, e.encodedName(m)...)
	}
}
