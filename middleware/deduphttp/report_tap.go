package deduphttp

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"sync"

	"github.com/felixge/httpsnoop"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// This file lets a mode with ReportOnly see a request's body and its response, and changes neither.

// A bodyTap copies a body as the handler reads it.
type bodyTap struct {
	io.ReadCloser
	declared, limit int64
	arrived         func(content []byte, refusal error) // is called at most once

	mu      sync.Mutex // for Whole, since a handler may read on a goroutine of its own
	content []byte
	isOver  bool
	isWhole bool
}

func (b *bodyTap) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.note(p[:n], err)
	return n, err
}

func (b *bodyTap) note(read []byte, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.isOver {
		return
	}
	size := int64(len(b.content) + len(read))
	refusal := refusalForRead(err)
	if size > b.limit {
		refusal = bodyTooLarge(b.limit)
	}
	if refusal != nil {
		b.isOver = true
		b.content = nil
		b.arrived(nil, refusal)
		return
	}
	b.content = append(b.content, read...)
	// A decoder stops at the end of its value, and may never read io.EOF.
	if err != nil || size == b.declared {
		b.isOver = true
		b.isWhole = true
		b.arrived(b.content, nil)
	}
}

// Whole is for an inner mode that gets the request after its body has been read, as when it is routed again.
func (b *bodyTap) Whole() (content []byte, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.isWhole {
		return nil, false
	}
	return b.content, true
}

// serveWatched is [outcome.Watchable] for a plain handler. It fills in answer as it goes, since the handler may panic.
func serveWatched(next http.Handler, w http.ResponseWriter, r *http.Request, o *outcome.Outcome, answer *outcome.Response) {
	answer.Header = w.Header()
	noteStatus := func(status int) {
		if answer.Status == 0 && !isInterim(status) {
			answer.Status = status
			o.CheckPanic(status)
		}
	}
	// All bytes count, also those that a client who has hung up does not get. A mode would keep them for the retry.
	next.ServeHTTP(httpsnoop.Wrap(w, httpsnoop.Hooks{
		WriteHeader: func(writeHeader httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(status int) {
				noteStatus(status)
				writeHeader(status)
			}
		},
		Write: func(write httpsnoop.WriteFunc) httpsnoop.WriteFunc {
			return func(p []byte) (int, error) {
				noteStatus(http.StatusOK)
				if answer.Size == 0 {
					o.CheckTimeout(answer.Status)
				}
				answer.Size += int64(len(p))
				return write(p)
			}
		},
		ReadFrom: func(readFrom httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(src io.Reader) (int64, error) {
				n, err := readFrom(src)
				if n > 0 {
					noteStatus(http.StatusOK)
				}
				answer.Size += n
				return n, err
			}
		},
		Flush: func(flush httpsnoop.FlushFunc) httpsnoop.FlushFunc {
			return func() {
				noteStatus(http.StatusOK)
				flush()
			}
		},
		Hijack: func(hijack httpsnoop.HijackFunc) httpsnoop.HijackFunc {
			return func() (net.Conn, *bufio.ReadWriter, error) {
				conn, buffers, err := hijack()
				if err == nil {
					answer.Status = http.StatusSwitchingProtocols
				}
				return conn, buffers, err
			}
		},
	}), r)
}
