package digest

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"

	"github.com/dedup/dedup/middleware/internal/protomap"
)

// IsConnect reports whether r is a call of Connect. It goes by a header that other clients with protocol buffers do not send.
func IsConnect(r *http.Request) bool { return r.Header.Get("Connect-Protocol-Version") != "" }

// sortMaps makes a binary message of Connect the same in each try, though its client writes maps in a new order each time.
// A message without a map counts byte for byte, as it was sent.
func (p *payload) sortMaps(r *http.Request) {
	if p.kind != bodyOpaque || p.mediaType != "application/proto" || !IsConnect(r) {
		return
	}
	message := unpackedCopy(p.body, r.Header.Get("Content-Encoding"), p.rule.MaxBody)
	hasMap := protomap.Sort(message)
	if hasMap && !bytes.Equal(message, p.body) {
		p.body = message
		p.hasSortedMaps = true
	}
}

// unpackedCopy returns nil if it cannot get at all of the message.
func unpackedCopy(body []byte, encoding string, limit int64) []byte {
	if encoding == "" || encoding == "identity" {
		return bytes.Clone(body)
	}
	if encoding != "gzip" {
		return nil
	}
	packed, err := gzip.NewReader(bytes.NewReader(body))
	if err != nil {
		return bytes.Clone(body) // Outer middleware has unpacked it, or the handler will refuse it.
	}
	message, err := io.ReadAll(http.MaxBytesReader(nil, packed, limit))
	if err != nil {
		return nil
	}
	return message
}
