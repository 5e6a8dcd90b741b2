package deduphttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// These tests are about who gets a stored response, and in what form.

func keyedAt(host string) *http.Request {
	r := keyed("k")
	r.Host = host
	return r
}

func TestAnotherHostDoesNotGetTheResponse(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = takes(time.Second)
		wait := s.inBackground(keyedAt("a.example"), "200 done")
		s.want(keyedAt("b.example"), "422 mismatch")
		s.want(keyedAt("192.0.2.1"), "409 in-flight")
		wait()
		s.want(keyedAt("b.example"), "422 mismatch")
		for _, same := range []string{"A.Example.:443", "192.0.2.1:8080", "[::1]"} {
			s.want(keyedAt(same), "200 replayed done")
		}
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.AnyHost())
		s.want(keyedAt("b.example"), "200 replayed done")
	})
	withKeys(t, func(s *site) {
		s.want(keyedAt("192.0.2.1"), "200 run 1")
		s.want(keyedAt("a.example"), "200 replayed run 1")
	})
}

func TestAnotherHostDoesNotResumeTheSteps(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, r *http.Request) {
			_, _ = dedup.Step(r.Context(), fmt.Sprint(s.runs.Load()), func(context.Context, dedup.StepInfo) (int, error) { return 7, nil })
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		for _, same := range []string{"a.example", "192.0.2.1", "a.example"} {
			s.want(keyedAt(same), "503 $")
			s.want(keyedAt("b.example"), "422 mismatch")
		}
	}, deduphttp.Resumable())
}

func TestCookiesAreReplayedOnlyToACallerOfTheirOwn(t *testing.T) {
	type mode = func(http.Handler) http.Handler
	for want, modes := range map[string]func(*site) []mode{
		"visit=2, session=1": func(s *site) []mode { return []mode{deduphttp.Idempotency(s.g, user)} },
		"visit=2": func(s *site) []mode {
			return []mode{deduphttp.Idempotency(s.g, deduphttp.Everyone), deduphttp.Webhook(s.g, "bank", user)}
		},
	} {
		onSite(t, func(s *site) {
			s.work = func(w http.ResponseWriter, _ *http.Request) { w.Header().Add("Set-Cookie", "session=1") }
			for _, s.protect = range modes(s) {
				var w *httptest.ResponseRecorder
				for _, visit := range []string{"visit=1", "visit=2"} {
					w = httptest.NewRecorder()
					w.Header().Set("Set-Cookie", visit)
					s.ServeHTTP(w, keyed("k"))
				}
				s.wantHeader(w.Result(), "Set-Cookie", want)
			}
		})
	}
}

func TestAResponseDoesNotStandInTheStoreInClear(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Set-Cookie", "session=s3cret")
			fmt.Fprint(w, "key=s3cret")
		}
		s.send(keyed("k"))
		value, err := s.store.Get(s.Context(), record.PrefixOf("dedup").Key(record.KindDo, dedup.Key("http", "ann", "POST", "/pay", "k")))
		if value == nil || bytes.Contains(value, []byte("s3cret")) {
			s.Errorf("the store has %q, %v", value, err)
		}
		s.want(keyed("k"), "200 replayed key=s3cret")

		// It still opens once encryption is turned on.
		s.protect = deduphttp.Idempotency(storetest.New(s, s.store, dedup.WithEncryption(make([]byte, 32))), user, s.logger)
		s.want(keyed("k"), "200 replayed key=s3cret")
		// And then the call's own key is no longer enough.
		s.send(keyed("k2"))
		s.protect = deduphttp.Idempotency(s.g, user, s.logger)
		s.want(keyed("k2"), "500 internal")
	})
}

func gzipped(text string) string {
	var buffer bytes.Buffer
	w := gzip.NewWriter(&buffer)
	_, _ = io.WriteString(w, text) // a Buffer cannot fail
	_ = w.Close()
	return buffer.String()
}

// encoding answers as middleware that compresses does.
func encoding(coding, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Accept-Encoding")
		w.Header().Set("Content-Encoding", coding)
		w.Header().Set("Content-Length", fmt.Sprint(len(body)))
		fmt.Fprint(w, body)
	}
}

func TestAReplayHasAnEncodingThatItsClientAccepts(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = encoding("gzip", gzipped("paid"))
		s.send(keyed("k", "Accept-Encoding", "gzip"))
		for _, accepted := range []string{"gzip", "br, GZIP;q=0.5", "*"} {
			s.wantHeader(s.want(keyed("k", "Accept-Encoding", accepted), "200 replayed "+gzipped("paid")+"$"), "Content-Encoding", "gzip")
		}
		for _, accepted := range []string{"", "identity", "br", "*, gzip; q=0"} {
			replay := s.want(keyed("k", "Accept-Encoding", accepted), "200 replayed paid$")
			s.wantHeader(replay, "Content-Encoding", "")
			s.wantHeader(replay, "Content-Length", "")
		}

		p, err := deduphttp.Peek(s.Context(), s.g, "ann", http.MethodPost, "/pay", "k")
		must(s, err)
		w := httptest.NewRecorder()
		p.Value.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/status", nil))
		if w.Body.String() != "paid" {
			s.Errorf("Peek has written %q", w.Body)
		}
	})
	withKeys(t, func(s *site) {
		s.work = encoding("br", "packed")
		s.send(keyed("k", "Accept-Encoding", "gzip"))
		s.want(keyed("k", "Accept-Encoding", "gzip"), "200 replayed packed")
		s.want(keyed("k", "Accept-Encoding", "br"), "200 replayed packed")
		s.want(keyed("k"), "422 mismatch: A request with this idempotency key has run, and its response depends on the header Accept-Encoding.")
		s.wantRuns(1)
	})
	withKeys(t, func(s *site) {
		s.work = encoding("gzip", gzipped("paid")[:12])
		s.send(keyed("k", "Accept-Encoding", "gzip"))
		s.want(keyed("k"), "422 mismatch")
	})
	onWebhook(t, func(s *site) {
		s.work = encoding("br", "packed")
		first := event("e")
		first.Header.Set("Accept-Encoding", "br")
		s.send(first)
		s.want(event("e"), "200 replayed $")
	})
}

func TestAReplayHasNoCORSHeadersOfAnotherOrigin(t *testing.T) {
	for allowed, toOther := range map[string]string{"https://a.example": "", "*": "*"} {
		withKeys(t, func(s *site) {
			s.work = func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Vary", "Origin")
				w.Header().Set("Access-Control-Allow-Origin", allowed)
			}
			s.send(keyed("k"))
			for origin, want := range map[string]string{"": allowed, "https://a.example": allowed, "https://b.example": toOther} {
				s.wantHeader(s.want(keyed("k", "Origin", origin), "200 replayed"), "Access-Control-Allow-Origin", want)
			}
		})
	}
}

func TestAReplayHonoursVary(t *testing.T) {
	withKeys(t, func(s *site) {
		s.work = copying("Vary", "accept-language, Authorization, Cookie, Accept-Encoding, *", http.StatusCreated)
		s.send(keyed("k", "Accept-Language", "de, en;q=0.5", "Authorization", "old"))
		s.want(keyed("k", "Accept-Language", "EN; q=0.5,de", "Authorization", "fresh", "Cookie", "a=1", "Accept-Encoding", "br"), "201 replayed")
		for _, other := range []string{"fr", ""} {
			s.want(keyed("k", "Accept-Language", other), "422 mismatch: A request with this idempotency key has run, and its response depends on the header Accept-Language.")
		}
		s.wantRuns(1)

		// This is part of the stored format. Never change it to make a test pass.
		want := "=\x0fAccept-Language\x10" + hash("de,en;q=0.5")[:16]
		if got := s.stored("k", "nothing"); !strings.Contains(got, want) {
			s.Errorf("stored %q", got)
		}
	})
}
