package dedupwatermill

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/dedup/dedup"
)

// This file has the stored form of a handler's outputs, which docs/internals/storage-format.md describes.
// It is not JSON, whose base64 would take a third more of the room, and which changes text that is not UTF-8.

const outputsVersion = 1

var errUnreadable = fmt.Errorf("%w: the kept outputs are not of format version %d", dedup.ErrNoResult, outputsVersion)

// encodeOutputs is for one output or more. No outputs are stored as no bytes.
func encodeOutputs(outputs []*message.Message) []byte {
	data := []byte{outputsVersion}
	for _, output := range outputs {
		data = appendText(data, output.UUID)
		data = binary.AppendUvarint(data, uint64(len(output.Metadata)))
		for _, name := range slices.Sorted(maps.Keys(output.Metadata)) {
			data = appendText(data, name)
			data = appendText(data, output.Metadata[name])
		}
		data = appendText(data, output.Payload)
	}
	return data
}

func appendText[T string | message.Payload](data []byte, text T) []byte {
	data = binary.AppendUvarint(data, uint64(len(text)))
	return append(data, text...)
}

// decodeOutputs returns new messages that carry ctx.
func decodeOutputs(ctx context.Context, data []byte) ([]*message.Message, error) {
	if len(data) == 0 {
		return nil, nil
	}
	if data[0] != outputsVersion {
		return nil, errUnreadable
	}
	var outputs []*message.Message
	r := reader{rest: data[1:]}
	for len(r.rest) > 0 {
		output := message.NewMessageWithContext(ctx, string(r.text()), nil)
		for range r.size() {
			name := string(r.text())
			output.Metadata[name] = string(r.text())
		}
		output.Payload = slices.Clip(r.text()) // A publisher that appends to it must not overwrite the next output.
		outputs = append(outputs, output)
	}
	if r.isBroken {
		return nil, errUnreadable
	}
	return outputs, nil
}

// A reader takes values off the front of stored outputs. After the first that is malformed, all are empty.
type reader struct {
	rest     []byte
	isBroken bool
}

// size reads a number of bytes or of names, neither of which can exceed the bytes that are left.
func (r *reader) size() int {
	size, width := binary.Uvarint(r.rest)
	if width <= 0 || size > uint64(len(r.rest)-width) {
		r.rest = nil
		r.isBroken = true
		return 0
	}
	r.rest = r.rest[width:]
	return int(size)
}

func (r *reader) text() []byte {
	size := r.size()
	text := r.rest[:size]
	r.rest = r.rest[size:]
	return text
}
