package journal

import (
	"slices"

	"github.com/dedup/dedup/internal/record"
)

// A step is an entry of the journal, with what this attempt has done to it.
type step struct {
	record.Step
	encoded []byte // as it is stored; the result shares its memory
	taken   bool   // it is running or finished in this attempt
}

// entries are the steps of a journal. A step is encoded when it changes, and not again for each write.
type entries struct {
	inOrder []*step
	byName  map[string]*step
	room    int // how many more bytes of results fit
}

func newEntries(steps []record.Step, reserved int) entries {
	e := entries{byName: make(map[string]*step, len(steps)), room: roomAfter(nil, reserved)}
	for _, s := range steps {
		e.add(s)
	}
	return e
}

func (e *entries) add(content record.Step) *step {
	s := new(step)
	e.set(s, content)
	e.inOrder = append(e.inOrder, s)
	e.byName[s.Name] = s
	return s
}

// set copies the content, so its caller may change the result afterwards.
func (e *entries) set(s *step, content record.Step) {
	e.room += len(s.Result) - len(content.Result)
	s.encoded = content.Encode()
	s.Step = content
	s.Result = s.encoded[len(s.encoded)-len(content.Result):]
}

// drop is for a step that has no result.
func (e *entries) drop(name string) {
	e.inOrder = slices.DeleteFunc(e.inOrder, func(s *step) bool { return s.Name == name })
	delete(e.byName, name)
}
