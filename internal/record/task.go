package record

import (
	"encoding/binary"
	"time"
)

const tagTask Tag = 'T'

// Cancelled is the outcome of a [Task] that was closed before its work had one.
const Cancelled Tag = 'N'

// A Seed is a hash of a task's namespace, name, key and input. The keys of its steps are derived from it.
type Seed [32]byte

// Content is bytes that may be sealed. Its tag is 0 if there are none, and otherwise one of a [Work].
type Content struct {
	Tag   Tag
	Bytes []byte
}

// A Task is work with steps whose key and input are stored. Package task explains the protocol.
type Task struct {
	Owner  Nonce  // of the latest writer
	Writes uint64 // by all owners, so that it orders the values of one task
	ID     Nonce  // tells this task from one that had its key before the retention ended
	// HasTwin means that this value was written during a move, when the other store had a copy of the task too, or was about to.
	HasTwin bool

	Seed      Seed
	Began     time.Time     // in whole milliseconds, as are Due and Retention
	Retention time.Duration // the least for which the task is kept once it is closed

	Attempts uint32
	Unended  uint32    // how many of the latest attempts have stored no end: they died, or one still runs
	Due      time.Time // when Resume may make the next attempt

	Name      string  // of at most 255 bytes
	Request   Content // see [Request]; none once the task is cancelled
	LastError Content
	Outcome   Content // none while the task is open
	Steps     []Step  // none once the task is done, and without their results once it is cancelled
}

// IsOpen reports whether the task has no outcome yet.
func (r Task) IsOpen() bool { return r.Outcome.Tag == 0 }

// taskHeadSize is the size of the fields of a Task up to its name.
const taskHeadSize = nonceSize + 8 + nonceSize + 1 + len(Seed{}) + 8 + MillisSize + 4 + 4 + 8

// Size returns the size of the stored value.
func (r Task) Size() int {
	const contentHead = 1 + 4
	contents := 3*contentHead + len(r.Request.Bytes) + len(r.LastError.Bytes) + len(r.Outcome.Bytes)
	return headerSize + taskHeadSize + 1 + len(r.Name) + contents + sizeOfSteps(r.Steps)
}

// Encode returns the stored value.
func (r Task) Encode() []byte {
	b := r.appendHead(header(tagTask, r.Size()-headerSize))
	b = r.appendRequest(b)
	b = r.appendEnding(b)
	return appendSteps(b, r.Steps)
}

// Head returns the start of the stored value: all fields of a fixed size. No two values of an open task have
// the same head. The nonce and the count of writes would not do, since a move sets HasTwin and changes neither.
func (r Task) Head() []byte { return r.appendHead(header(tagTask, taskHeadSize)) }

// Body returns what lies between the head and the steps, in two parts. An attempt changes only the second.
func (r Task) Body() (request, ending []byte) { return r.appendRequest(nil), r.appendEnding(nil) }

func (r Task) appendHead(b []byte) []byte {
	b = append(b, r.Owner[:]...)
	b = binary.BigEndian.AppendUint64(b, r.Writes)
	b = append(b, r.ID[:]...)
	b = appendBool(b, r.HasTwin)
	b = append(b, r.Seed[:]...)
	b = binary.BigEndian.AppendUint64(b, uint64(r.Began.UnixMilli()))
	b = AppendMillis(b, r.Retention)
	b = binary.BigEndian.AppendUint32(b, r.Attempts)
	b = binary.BigEndian.AppendUint32(b, r.Unended)
	return binary.BigEndian.AppendUint64(b, uint64(r.Due.UnixMilli()))
}

func (r Task) appendRequest(b []byte) []byte { return r.Request.appendTo(appendSized(b, 1, r.Name)) }

func (r Task) appendEnding(b []byte) []byte { return r.Outcome.appendTo(r.LastError.appendTo(b)) }

func (c Content) appendTo(b []byte) []byte { return appendSized(append(b, byte(c.Tag)), 4, c.Bytes) }

func appendBool(b []byte, isSet bool) []byte {
	if isSet {
		return append(b, 1)
	}
	return append(b, 0)
}

// DecodeTask reads a stored value. The contents and results share its memory.
func DecodeTask(value []byte) (Task, error) {
	t, body, err := splitHeader(value)
	if err != nil {
		return Task{}, err
	}
	if t != tagTask || len(body) < taskHeadSize {
		return Task{}, errMalformedRecord
	}
	in := reader{rest: body}
	var r Task
	r.Owner = Nonce(in.take(nonceSize))
	r.Writes = in.number(8)
	r.ID = Nonce(in.take(nonceSize))
	hasTwin := in.number(1)
	r.HasTwin = hasTwin == 1
	r.Seed = Seed(in.take(uint64(len(r.Seed))))
	r.Began = time.UnixMilli(int64(in.number(8)))
	retention, isRetentionValid := ReadMillis(in.take(MillisSize))
	r.Retention = retention
	r.Attempts = uint32(in.number(4))
	r.Unended = uint32(in.number(4))
	r.Due = time.UnixMilli(int64(in.number(8)))
	r.Name = string(in.sized(1))
	r.Request = in.content()
	r.LastError = in.content()
	r.Outcome = in.content()
	steps, areStepsValid := in.steps()
	r.Steps = steps

	outcome := r.Outcome.Tag
	isOutcomeValid := r.IsOpen() || outcome == Cancelled || outcome == Done || outcome.hasContent()
	if in.short || hasTwin > 1 || !isRetentionValid || retention == 0 || !areStepsValid || !isOutcomeValid {
		return Task{}, errMalformedRecord
	}
	return r, nil
}

func (r *reader) content() Content {
	tag := Tag(r.number(1))
	return Content{tag, r.sized(4)}
}

// A Request is what a task was accepted with.
type Request struct {
	Key   string
	Input []byte
	// NeedsZeros means that a part of the input which JSON writes as zero, such as a pointer to false, is not zero.
	NeedsZeros bool
}

// Encode returns the stored bytes.
func (r Request) Encode() []byte {
	b := appendBool(make([]byte, 0, 1+4+len(r.Key)+len(r.Input)), r.NeedsZeros)
	b = appendSized(b, 4, r.Key)
	return append(b, r.Input...)
}

// DecodeRequest reads stored bytes. The input shares their memory.
func DecodeRequest(data []byte) (Request, error) {
	in := reader{rest: data}
	needsZeros := in.number(1)
	key := in.sized(4)
	if in.short || needsZeros > 1 {
		return Request{}, errMalformedRecord
	}
	return Request{string(key), in.rest, needsZeros == 1}, nil
}
