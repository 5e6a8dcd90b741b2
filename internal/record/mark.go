package record

import (
	"bytes"
	"encoding/binary"
	"time"
)

// This file has the records that a state machine needs only during a move.

// KindMark is the kind of a [Mark]'s key.
const KindMark Kind = 'm'

const (
	tagMark  Tag = 'M'
	tagBlank Tag = 'E'
)

// A Mark says that its store has taken part in one step of a state machine.
type Mark struct {
	Owner     Nonce
	Retention time.Duration // of that step's state, in whole milliseconds
}

// Encode returns the stored value.
func (r Mark) Encode() []byte {
	b := append(header(tagMark, nonceSize+8), r.Owner[:]...)
	return binary.BigEndian.AppendUint64(b, uint64(r.Retention.Milliseconds()))
}

// DecodeMark reads a stored value.
func DecodeMark(value []byte) (Mark, error) {
	t, body, err := splitHeader(value)
	if err != nil {
		return Mark{}, err
	}
	if t != tagMark || len(body) != nonceSize+8 {
		return Mark{}, errMalformedRecord
	}
	milliseconds := binary.BigEndian.Uint64(body[nonceSize:])
	return Mark{Owner: Nonce(body), Retention: time.Duration(milliseconds) * time.Millisecond}, nil
}

// Blank returns the stored value of a state machine whose first step is about to be written.
func Blank() []byte { return header(tagBlank, 0) }

// DecodeStateOrBlank is [DecodeState] for a key that may also hold a [Blank], which has not started.
func DecodeStateOrBlank(value []byte) (State, error) {
	if bytes.Equal(value, Blank()) {
		return State{}, nil
	}
	return DecodeState(value)
}
