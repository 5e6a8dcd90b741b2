package deduphttp

import (
	"bytes"
	"context"
	"io"
	"net/http"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A lookahead lets a user's function read from a body that the handler is yet to get. It remembers what is read, up to a limit.
type lookahead struct {
	body  io.ReadCloser
	limit int64
	read  []byte
	err   error // at which the body has stopped, also io.EOF

	isShared bool // body is a second reader of content in memory, so the request's own is untouched
}

// A wholeBody is one that may have all of its content in memory.
type wholeBody interface {
	Whole() (content []byte, ok bool)
}

// contentOf returns r's body if that is in memory. It does not ask for one that is declared to be over
// the limit, which an adapter might have to load first.
func contentOf(r *http.Request, limit int64) (content []byte, ok bool) {
	if r.Body == nil || r.Body == http.NoBody {
		return nil, true
	}
	if whole, can := r.Body.(wholeBody); can && r.ContentLength <= limit {
		return whole.Whole()
	}
	return nil, false
}

// lookAhead gives look a copy of r with the context ctx. It reads only as much of the body as look asks for.
func lookAhead(ctx context.Context, r *http.Request, limit int64, look func(*http.Request)) *lookahead {
	ahead := &lookahead{body: r.Body, limit: limit}
	if content, ok := contentOf(r, limit); ok {
		ahead.body = outcome.HeldBody(content)
		ahead.isShared = true
	}
	probe := r.WithContext(ctx)
	probe.Body = io.NopCloser(ahead)
	cloneForms(probe)
	look(probe)
	removeUploads(probe, r)
	return ahead
}

func (l *lookahead) Read(p []byte) (n int, err error) {
	if l.err == nil && !l.isOverLimit() {
		n, l.err = l.body.Read(p)
		l.read = append(l.read, p[:n]...)
	}
	if l.isOverLimit() {
		return n, &http.MaxBytesError{Limit: l.limit}
	}
	return n, l.err
}

func (l *lookahead) isOverLimit() bool { return int64(len(l.read)) > l.limit }

// isAtEnd reports whether all of the body has been read.
func (l *lookahead) isAtEnd() bool { return isEnd(l.err) }

// refusal is not nil if the function has met a body that is too large or broken.
func (l *lookahead) refusal() error {
	if l.isOverLimit() {
		return bodyTooLarge(l.limit)
	}
	return refusalForRead(l.err)
}

// restore returns r with its body as it was before the look, also beyond the limit.
func (l *lookahead) restore(r *http.Request) *http.Request {
	if l.isShared || len(l.read) == 0 && l.err == nil {
		return r
	}
	restored := r.WithContext(r.Context())
	if l.isAtEnd() {
		restored.Body = outcome.HeldBody(l.read)
		return restored
	}
	var rest io.Reader = l.body
	if l.err != nil {
		rest = failingReader{l.err}
	}
	restored.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(l.read), rest), l.body}
	return restored
}

type failingReader struct{ err error }

func (r failingReader) Read([]byte) (int, error) { return 0, r.err }
