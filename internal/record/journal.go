package record

import "encoding/binary"

const tagJournal Tag = 'J'

// Begun is the tag of a [Step] that has no outcome yet. A step with an outcome uses the tags of a [Work].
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
	size := nonceSize + 8 + 1 + len(r.Fingerprint) + sizeOfSteps(r.Steps)
	return appendSteps(r.appendHead(header(tagJournal, size)), r.Steps)
}

// Head returns the part of the stored value that comes before the steps.
func (r Journal) Head() []byte {
	return r.appendHead(header(tagJournal, nonceSize+8+1+len(r.Fingerprint)))
}

func (r Journal) appendHead(b []byte) []byte {
	b = append(b, r.Owner[:]...)
	b = binary.BigEndian.AppendUint64(b, r.Writes)
	return appendSized(b, 1, r.Fingerprint)
}

// Encode returns the step's part of a stored value, which ends with the result.
func (s Step) Encode() []byte { return s.appendTo(make([]byte, 0, s.size())) }

func (s Step) size() int { return 1 + 1 + len(s.Name) + 4 + len(s.Result) }

func (s Step) appendTo(b []byte) []byte {
	b = append(b, byte(s.Tag))
	b = appendSized(b, 1, s.Name)
	return appendSized(b, 4, s.Result)
}

func sizeOfSteps(steps []Step) (size int) {
	for _, s := range steps {
		size += s.size()
	}
	return size
}

func appendSteps(b []byte, steps []Step) []byte {
	for _, s := range steps {
		b = s.appendTo(b)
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
	steps, areStepsValid := in.steps()
	r.Steps = steps
	if in.short || !areStepsValid || !r.Fingerprint.isValid() {
		return Journal{}, errMalformedRecord
	}
	return r, nil
}

// steps reads all that is left.
func (r *reader) steps() (steps []Step, areValid bool) {
	for len(r.rest) > 0 {
		s := Step{Tag: Tag(r.number(1)), Name: string(r.sized(1)), Result: r.sized(4)}
		if s.Tag != Begun && s.Tag != Done && !s.Tag.hasContent() {
			return nil, false
		}
		steps = append(steps, s)
	}
	return steps, true
}

// IsFinished reports whether the step has an outcome.
func (s Step) IsFinished() bool { return s.Tag != 0 && s.Tag != Begun }

// A Failure is a final error. It takes the place of the result in a [Work] or a [Step] that is [Final].
type Failure struct {
	Code    string // of at most 255 bytes
	Message string // of at most 65,535
	Detail  []byte // an adapter's own
}

// Encode returns the stored bytes.
func (f Failure) Encode() []byte {
	b := appendSized(nil, 1, f.Code)
	b = appendSized(b, 2, f.Message)
	return append(b, f.Detail...)
}

// DecodeFailure reads stored bytes. The detail shares their memory.
func DecodeFailure(data []byte) (Failure, error) {
	in := reader{rest: data}
	f := Failure{Code: string(in.sized(1)), Message: string(in.sized(2))}
	f.Detail = in.rest
	if in.short {
		return Failure{}, errMalformedRecord
	}
	return f, nil
}

// appendSized appends the size of data, as a big-endian number of width bytes, and then data.
func appendSized[T ~string | ~[]byte](b []byte, width int, data T) []byte {
	for i := width - 1; i >= 0; i-- {
		b = append(b, byte(len(data)>>(8*i)))
	}
	return append(b, data...)
}

// A reader takes fields from the front of a value. If a field is cut short, it sets short, and all later fields are empty.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) take(size uint64) (field []byte) {
	if size > uint64(len(r.rest)) {
		r.rest = nil
		r.short = true
		return nil
	}
	field, r.rest = r.rest[:size:size], r.rest[size:]
	return field
}

// number reads a big-endian number of width bytes.
func (r *reader) number(width uint64) (n uint64) {
	for _, b := range r.take(width) {
		n = n<<8 | uint64(b)
	}
	return n
}

// sized is the reverse of appendSized.
func (r *reader) sized(width uint64) []byte { return r.take(r.number(width)) }
