package bench

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// BenchmarkHTTP posts a small JSON order over loopback, to a handler that does next to nothing.
func BenchmarkHTTP(b *testing.B) {
	f := onRedis(b)
	post := func(h http.Handler) call {
		server := httptest.NewServer(h)
		b.Cleanup(server.Close)
		server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = 1024
		return func(ctx context.Context, key string) error {
			body := `{"order": "` + key + `", "items": [{"sku": "A-100", "count": 2}], "cents": 4200}`
			return postTo(ctx, server, key, []byte(body), http.StatusOK)
		}
	}
	memory := storetest.Open(b, "memory://?retention=2s")
	f.add("unprotected", post(takeOrder))
	f.add("Lock, memory", post(deduphttp.Lock(memory, deduphttp.Everyone, "order")(takeOrder)))
	f.add("Idempotency, memory", post(deduphttp.Idempotency(memory, deduphttp.Everyone)(takeOrder)))
	f.add("Lock, Redis", post(deduphttp.Lock(f.guard, deduphttp.Everyone, "order")(takeOrder)))
	f.add("Idempotency, Redis", post(deduphttp.Idempotency(f.guard, deduphttp.Everyone)(takeOrder)))
	f.compare()
}

// alone compares a lone caller's work with the hand-written way, in a benchmark of that name.
func (f *redisField) alone(name string, byHand, ours call) {
	f.b.Run(name, func(b *testing.B) {
		pair := field{b: b, reset: f.reset, mostCallers: 1}
		pair.add("by hand", byHand)
		pair.add("deduphttp", ours)
		pair.compare()
	})
}

// firstAndReplay compares two handlers on new keys, and then on one key.
func (f *redisField) firstAndReplay(sent httpBody, byHand, ours http.Handler) {
	f.alone(sent.name+"/first", sent.postTo(byHand), sent.postTo(ours))
	f.alone(sent.name+"/replay", repeating(sent.postTo(byHand)), repeating(sent.postTo(ours)))
}

// BenchmarkHTTPBody shows what it costs that Idempotency compares what a body means, and not its raw bytes.
func BenchmarkHTTPBody(b *testing.B) {
	f := onRedis(b)
	for _, sent := range []httpBody{
		smallObjects("JSON-100KB", 100_000),
		jsonBody("JSON-100KB-indented", 100_000, "  ", customerOf),
		jsonBody("JSON-100KB-text", 100_000, "", func(int) string { return prose(90_000) }),
		formBody("form-1KB", 20, 30),
		formBody("form-1MB", 10, 80_000),
		formBody("form-3000-fields", 3000, 10),
		uploadBody("upload-1KB", 3, 500),
		uploadBody("upload-1MB", 3, 1_000_000),
	} {
		handler := sent.handler(result)
		f.firstAndReplay(sent, idempotencyByHand(f.client, handler), deduphttp.Idempotency(f.guard, deduphttp.Everyone)(handler))
	}
}

func BenchmarkHTTPLargeResponse(b *testing.B) {
	f := onRedis(b)
	sent := smallObjects("400KB", 100)
	handler := sent.handler([]byte(prose(400_000)))
	f.firstAndReplay(sent, idempotencyByHand(f.client, handler), deduphttp.Idempotency(f.guard, deduphttp.Everyone)(handler))
}

func BenchmarkHTTPLock(b *testing.B) {
	f := onRedis(b)
	for _, sent := range []httpBody{smallObjects("small", 100), smallObjects("100KB", 100_000)} {
		handler := sent.handler(result)
		f.alone(sent.name, sent.postTo(lockByHand(f.client, handler)), sent.postTo(deduphttp.Lock(f.guard, deduphttp.Everyone, "order")(handler)))
	}
}

func BenchmarkHTTPWebhook(b *testing.B) {
	f := onRedis(b)
	sent := jsonBody("2KB", 2000, "", customerOf)
	handler := sent.handler(result)
	f.firstAndReplay(sent, webhookByHand(f.client, handler), deduphttp.Webhook(f.guard, "bank", sentKey)(handler))
}

// BenchmarkHTTPForm issues a token, and then posts a form that has it.
func BenchmarkHTTPForm(b *testing.B) {
	f := onRedis(b)
	form := deduphttp.NewForm(f.guard, deduphttp.Everyone, "order")
	issueByHand := orFail(func(w http.ResponseWriter, r *http.Request) error {
		token := rand.Text()
		w.Header().Set(deduphttp.TokenHeader, token)
		return f.client.Set(r.Context(), token, "", ttl).Err()
	})
	for _, sent := range []httpBody{formBody("small", 5, 20), formBody("100KB", 10, 8000)} {
		handler := sent.handler(result)
		spendByHand := orFail(func(w http.ResponseWriter, r *http.Request) error {
			deleted, err := f.client.Del(r.Context(), r.PostFormValue(deduphttp.TokenField)).Result()
			handler.ServeHTTP(w, r)
			return expect(deleted == 1, err)
		})
		fillIn := func(issue, protected http.Handler) call {
			return func(ctx context.Context, key string) error {
				page := httptest.NewRecorder()
				issue.ServeHTTP(page, new(http.Request).WithContext(ctx))
				filled := sent
				filled.content = fmt.Appendf(nil, "%s=%s&%s", deduphttp.TokenField, page.Header().Get(deduphttp.TokenHeader), sent.content)
				return filled.postTo(protected)(ctx, key)
			}
		}
		f.alone(sent.name, fillIn(issueByHand, spendByHand), fillIn(http.HandlerFunc(form.IssueToken), form.Protect(handler)))
	}
}

// BenchmarkHTTPResumable has a handler of three steps. By hand, each is looked up and then stored under a key of its own.
func BenchmarkHTTPResumable(b *testing.B) {
	f := onRedis(b)
	steps := []string{"reserve", "charge", "ship"}
	byHand := orFail(func(_ http.ResponseWriter, r *http.Request) error {
		for _, name := range steps {
			key := sentKey(r) + name
			found, err := f.client.Exists(r.Context(), key).Result()
			if err := expect(found == 0, err); err != nil {
				return err
			}
			if err := f.client.Set(r.Context(), key, result, ttl).Err(); err != nil {
				return err
			}
		}
		return nil
	})
	withSteps := orFail(func(_ http.ResponseWriter, r *http.Request) error {
		for _, name := range steps {
			_, err := dedup.Step(r.Context(), name, func(context.Context, dedup.StepInfo) ([]byte, error) { return result, nil })
			if err != nil {
				return err
			}
		}
		return nil
	})
	sent := smallObjects("3-steps", 100)
	resumable := deduphttp.Idempotency(f.guard, deduphttp.Everyone, deduphttp.Resumable())
	f.alone(sent.name, sent.postTo(idempotencyByHand(f.client, byHand)), sent.postTo(resumable(withSteps)))
}

// BenchmarkHTTPTransport posts over loopback. By hand, the client only sets a random key.
func BenchmarkHTTPTransport(b *testing.B) {
	for _, size := range []int{100, 400_000} {
		b.Run(fmt.Sprint(size, "B"), func(b *testing.B) {
			sent := smallObjects("", 100)
			server := httptest.NewServer(sent.handler([]byte(strings.Repeat("x", size))))
			defer server.Close()
			post := func(transport http.RoundTripper, key func() string) call {
				return func(ctx context.Context, _ string) error {
					request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, bytes.NewReader(sent.content))
					if err != nil {
						return err
					}
					request.Header.Set("Idempotency-Key", key())
					response, err := transport.RoundTrip(request)
					if err != nil {
						return err
					}
					defer response.Body.Close()
					received, err := io.ReadAll(response.Body)
					return expect(len(received) == size, err)
				}
			}
			f := field{b: b, mostCallers: 1}
			f.add("by hand", post(server.Client().Transport, rand.Text))
			f.add("deduphttp", post(deduphttp.Transport(server.Client().Transport), func() string { return "" }))
			f.compare()
		})
	}
}
