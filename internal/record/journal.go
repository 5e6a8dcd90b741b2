package record

import "encoding/binary"

const tagJournal Tag = 'J'

// Begun is the tag of a [Step] that has no outcome. One that has uses the tags of a [Work].
const Begun Tag = 'B'

// A Journal holds the steps of a resumable call.
type Journal struct {
	Owner       Nonce
	Writes      uint64 // by this owner, so that no two of its values are equal
	Fingerprint Fingerprint
	Steps       []Step // in the order in which they were first begun
}

// A Step is an entry of a [Journal].
type Step struct {
	Tag    Tag
	Name   string // of at most 255 bytes
	Result []byte // of a Result, or the Failure of a Final
}

// Encode returns the stored value.
func (r Journal) Encode() []byte {
	size := nonceSize + 8 + 1 + len(r.Fingerprint)
	for _, s := range r.Steps {
		size += 1 + 1 + len(s.Name) + 4 + len(s.Result)
	}
	b := binary.BigEndian.AppendUint64(append(header(tagJournal, size), r.Owner[:]...), r.Writes)
	b = appendSized(b, 1, r.Fingerprint)
	for _, s := range r.Steps {
		b = appendSized(appendSized(append(b, byte(s.Tag)), 1, s.Name), 4, s.Result)
	}
	return b
}

// DecodeJournal reads a stored value. The results share its memory.
func DecodeJournal(value []byte) (Journal, error) {
	t, body, err := splitHeader(value)
	if err != nil {
		return Journal{}, err
	}
	if t != tagJournal || len(body) < nonceSize+8 {
		return Journal{}, errMalformedRecord
	}
	r := Journal{Owner: Nonce(body), Writes: binary.BigEndian.Uint64(body[nonceSize:])}
	in := reader{rest: body[nonceSize+8:]}
	r.Fingerprint = Fingerprint(in.sized(1))
	for len(in.rest) > 0 {
		s := Step{Tag: Tag(in.take(1)[0]), Name: string(in.sized(1)), Result: in.sized(4)}
		if s.Tag != Begun && s.Tag != Done && !s.Tag.hasContent() {
			return Journal{}, errMalformedRecord
		}
		r.Steps = append(r.Steps, s)
	}
	if in.short || !r.Fingerprint.isValid() {
		return Journal{}, errMalformedRecord
	}
	return r, nil
}

// IsFinished reports whether the step has an outcome.
func (s Step) IsFinished() bool { return s.Tag != 0 && s.Tag != Begun }
