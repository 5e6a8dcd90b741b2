package dedup

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

// This file is the stored format of values, which docs/storage-format.md
// describes. Records outlive releases: add to it, and change nothing.

const formatVersion = 1

// A tag follows the version byte, and says how the rest is laid out.
type tag byte

const (
	tagClaim  tag = 'C' // a lock, or a Do that is running
	tagResult tag = 'R' // a Do that is done, with its result
	tagDone   tag = 'D' // a Do that is done, without one
	tagIssued tag = 'I'
	tagUsed   tag = 'U'
	tagState  tag = 'S'
)

const (
	headerSize      = 2
	nonceSize       = 16
	millisSize      = 6
	fingerprintSize = 16
	stepIDSize      = 8
)

var errMalformedRecord = errors.New("dedup: the stored record is malformed; is something else writing to this namespace?")

// A nonce makes a value one call's own.
type nonce [nonceSize]byte

func newNonce() (n nonce) {
	rand.Read(n[:])
	return n
}

// A fingerprint is a hash of fingerprintSize bytes, or empty.
type fingerprint string

func fingerprintOf(b []byte) fingerprint {
	if len(b) == 0 {
		return ""
	}
	sum := sha256.Sum256(b)
	return fingerprint(sum[:fingerprintSize])
}

func header(t tag, bodySize int) []byte {
	return append(make([]byte, 0, headerSize+bodySize), formatVersion, byte(t))
}

func splitHeader(value []byte) (t tag, body []byte, err error) {
	if len(value) > 0 && value[0] != formatVersion {
		return 0, nil, fmt.Errorf("dedup: the stored record has format version %d, and this release reads only %d", value[0], formatVersion)
	}
	if len(value) < headerSize {
		return 0, nil, errMalformedRecord
	}
	return tag(value[1]), value[headerSize:], nil
}

func appendMillis(b []byte, d time.Duration) []byte {
	var word [8]byte
	binary.BigEndian.PutUint64(word[:], uint64(d.Milliseconds()))
	return append(b, word[8-millisSize:]...)
}

// readMillis reports false for more than a Duration can hold.
func readMillis(b []byte) (time.Duration, bool) {
	var word [8]byte
	copy(word[8-millisSize:], b)
	ms := int64(binary.BigEndian.Uint64(word[:]))
	d := time.Duration(ms) * time.Millisecond
	return d, d.Milliseconds() == ms
}

// A workRecord is a lock or the record of a Do.
type workRecord struct {
	tag         tag
	owner       nonce
	fingerprint fingerprint
	horizon     time.Duration // of tagClaim; see lease
	result      []byte        // of tagResult
}

func (r workRecord) encode() []byte {
	b := append(header(r.tag, nonceSize+millisSize+len(r.fingerprint)+len(r.result)), r.owner[:]...)
	if r.tag == tagClaim {
		return append(appendMillis(b, r.horizon), r.fingerprint...)
	}
	b = append(b, byte(len(r.fingerprint)))
	return append(append(b, r.fingerprint...), r.result...)
}

func decodeWork(value []byte) (workRecord, error) {
	t, body, err := splitHeader(value)
	if err != nil {
		return workRecord{}, err
	}
	if len(body) <= nonceSize {
		return workRecord{}, errMalformedRecord
	}
	r, body, ok := workRecord{tag: t, owner: nonce(body)}, body[nonceSize:], false
	switch size := int(body[0]); {
	case t == tagClaim && len(body) >= millisSize:
		r.horizon, ok = readMillis(body[:millisSize])
		r.fingerprint = fingerprint(body[millisSize:])
	case t == tagResult && len(body) > size, t == tagDone && len(body) == 1+size:
		r.fingerprint, r.result, ok = fingerprint(body[1:1+size]), body[1+size:], true
	}
	if !ok || (r.fingerprint != "" && len(r.fingerprint) != fingerprintSize) {
		return workRecord{}, errMalformedRecord
	}
	return r, nil
}

// issuedRecord is the same for every token, so that Consume need not read it first.
func issuedRecord() []byte { return header(tagIssued, 0) }

func usedRecord(by nonce) []byte { return append(header(tagUsed, nonceSize), by[:]...) }

func checkUsed(value []byte) error {
	t, body, err := splitHeader(value)
	if err == nil && (t != tagUsed || len(body) != nonceSize) {
		return errMalformedRecord
	}
	return err
}

// trailLength is how many of its latest steps a state machine remembers.
const trailLength = 32

// A stepID makes a step one call's own.
type stepID [stepIDSize]byte

// A stateRecord is a state machine. The zero value is one that has not started.
type stateRecord struct {
	steps uint64
	trail []stepID // min(steps, trailLength) of them, the latest first
	state string
}

func (r stateRecord) encode() []byte {
	b := binary.BigEndian.AppendUint64(header(tagState, 8+len(r.trail)*stepIDSize+len(r.state)), r.steps)
	for _, id := range r.trail {
		b = append(b, id[:]...)
	}
	return append(b, r.state...)
}

func decodeState(value []byte) (stateRecord, error) {
	if value == nil {
		return stateRecord{}, nil
	}
	t, body, err := splitHeader(value)
	if err != nil {
		return stateRecord{}, err
	}
	if t != tagState || len(body) < 8 {
		return stateRecord{}, errMalformedRecord
	}
	r, body := stateRecord{steps: binary.BigEndian.Uint64(body)}, body[8:]
	r.trail = make([]stepID, min(r.steps, trailLength))
	if r.steps == 0 || len(body) <= len(r.trail)*stepIDSize {
		return stateRecord{}, errMalformedRecord
	}
	for i := range r.trail {
		r.trail[i], body = stepID(body), body[stepIDSize:]
	}
	r.state = string(body)
	return r, nil
}
