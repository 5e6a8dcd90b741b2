package bench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"net/http"
	"net/http/httptest"

	goredis "github.com/redis/go-redis/v9"
)

// This file has the middleware that people write themselves, and a way to call a handler with no network in between.

// An httpBody is what a client posts, with a handler that reads it as a real one would.
type httpBody struct {
	name        string
	contentType string
	content     []byte
	read        func(r *http.Request) error
}

// handler reads the body, and then answers with response.
func (b httpBody) handler(response []byte) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := b.read(r); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_, _ = w.Write(response)
	})
}

// postTo calls h in this process, and so leaves out the cost of HTTP, which would hide that of a middleware.
// The key is in the Idempotency-Key header and in the query.
func (b httpBody) postTo(h http.Handler) call {
	return func(ctx context.Context, key string) error {
		r, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://shop.example/orders?id="+key, bytes.NewReader(b.content))
		if err != nil {
			return err
		}
		r.Body = io.NopCloser(struct{ io.Reader }{r.Body}) // a server's body has only Read
		r.Header = http.Header{"Content-Type": {b.contentType}, "Idempotency-Key": {key}}
		w := &httptest.ResponseRecorder{Code: http.StatusOK} // with no Body, it drops what is written
		h.ServeHTTP(w, r)
		return expect(w.Code == http.StatusOK, nil)
	}
}

// repeating gives work the same key each time, so that all calls but the first are duplicates.
func repeating(work call) call {
	return func(ctx context.Context, _ string) error { return work(ctx, "repeated") }
}

func sentKey(r *http.Request) string { return r.Header.Get("Idempotency-Key") }

// takeBody puts the body back for the handler.
func takeBody(r *http.Request) ([]byte, error) {
	content, err := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(content))
	return content, err
}

// idempotencyByHand keeps a hash of the raw body with the response.
func idempotencyByHand(client *goredis.Client, next http.Handler) http.Handler {
	return orFail(func(w http.ResponseWriter, r *http.Request) error {
		content, err := takeBody(r)
		if err != nil {
			return err
		}
		return serveOnce(client, w, r, content, next)
	})
}

// webhookByHand compares no bodies.
func webhookByHand(client *goredis.Client, next http.Handler) http.Handler {
	return orFail(func(w http.ResponseWriter, r *http.Request) error { return serveOnce(client, w, r, nil, next) })
}

// serveOnce runs next and stores its response, or replays the stored one.
func serveOnce(client *goredis.Client, w http.ResponseWriter, r *http.Request, compared []byte, next http.Handler) error {
	answer, isReplay, err := answerOnce(r.Context(), client, sentKey(r), compared, func() ([]byte, error) {
		kept := &keepingWriter{ResponseWriter: w}
		next.ServeHTTP(kept, r)
		return kept.written, nil
	})
	if isReplay {
		_, _ = w.Write(answer)
	}
	return err
}

// lockByHand refuses a request with the same query and raw body as an earlier one.
func lockByHand(client *goredis.Client, next http.Handler) http.Handler {
	return orFail(func(w http.ResponseWriter, r *http.Request) error {
		content, err := takeBody(r)
		if err != nil {
			return err
		}
		sum := sha256.Sum256(content)
		if err := setNX(client)(r.Context(), r.URL.RawQuery+string(sum[:])); err != nil {
			return err
		}
		next.ServeHTTP(w, r)
		return nil
	})
}

func orFail(serve func(http.ResponseWriter, *http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := serve(w, r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
}

type keepingWriter struct {
	http.ResponseWriter
	written []byte
}

func (w *keepingWriter) Write(p []byte) (int, error) {
	w.written = append(w.written, p...)
	return w.ResponseWriter.Write(p)
}
