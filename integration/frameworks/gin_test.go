package frameworks

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/dedupgin"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func ginOf(c call) *gin.Context { return c.(ginCall).c }

func ginIdempotency(t *testing.T) gin.HandlerFunc {
	return dedupgin.Idempotency(deduptest.New(t).Guard, dedupgin.Everyone, waitForRecord...)
}

func startGinChain(t *testing.T, router *gin.Engine, chain ...gin.HandlerFunc) *client {
	router.POST("/orders", chain...)
	return newClient(t, serveHTTP(t, router))
}

func TestGinsContextHasTheKeyOnlyWithFallback(t *testing.T) {
	for fallback, want := range map[bool]error{true: nil, false: dedup.ErrInvalid} {
		router, got := gin.New(), make(chan error, 1)
		router.ContextWithFallback = fallback
		startGinChain(t, router, ginIdempotency(t), func(c *gin.Context) {
			_, err := dedup.StepKey(c, "charge")
			got <- err
		}).post()
		if err := <-got; !errors.Is(err, want) {
			t.Errorf("with ContextWithFallback %t, StepKey gave %v, want %v", fallback, err, want)
		}
	}
}

func TestGinsCachedBodyIsCompared(t *testing.T) {
	for name, tt := range map[string]struct {
		putBack string
		want    string
		other   int
	}{
		"left in the context": {"", `"1"`, http.StatusUnprocessableEntity},
		"replaced":            {"decrypted", `"decrypted"`, http.StatusOK},
	} {
		t.Run(name, func(t *testing.T) {
			c := ginFramework.start(t, &app{modes: []mode{idempotency()}, outer: func(c call) {
				_ = ginOf(c).ShouldBindBodyWithJSON(new(int))
				if tt.putBack != "" {
					ginOf(c).Request.Body = io.NopCloser(strings.NewReader(tt.putBack))
				}
			}, handle: func(c call) error { return c.JSON(http.StatusOK, c.Body()) }})
			c.send(request{body: "1"}).wantBody(t, tt.want)
			c.send(request{body: "2"}).want(t, tt.other)
		})
	}
}

func TestGinsEarlierErrorsAreNotTheHandlers(t *testing.T) {
	c := startGinChain(t, gin.New(), func(c *gin.Context) { _ = c.Error(errors.New("no cache")) }, ginIdempotency(t), func(*gin.Context) {})
	c.post()
	if second := c.post(); !second.isReplay() {
		t.Errorf("the second answer is %v", second)
	}
}

func TestGinsMiddlewareSeesTheSameStateAsWithoutAMode(t *testing.T) {
	for name, handle := range map[string]gin.HandlerFunc{
		"nothing":         func(*gin.Context) {},
		"Status":          func(c *gin.Context) { c.Status(201); c.Status(202) },
		"AbortWithStatus": func(c *gin.Context) { c.AbortWithStatus(403); c.Status(202) },
		"AbortWithError":  func(c *gin.Context) { _ = c.AbortWithError(402, errors.New("declined")) },
		"Error":           func(c *gin.Context) { c.Status(402); _ = c.Error(errors.New("declined")) },
		"String":          func(c *gin.Context) { c.String(201, "tea"); c.Status(202) },
	} {
		t.Run(name, func(t *testing.T) {
			states := make(chan string, 3)
			note := func(c *gin.Context) {
				c.Next()
				states <- fmt.Sprint(c.Writer.Status(), c.Writer.Written(), c.Writer.Size(), c.IsAborted(), len(c.Errors))
			}
			startGinChain(t, gin.New(), note, handle).post()
			startGinChain(t, gin.New(), note, ginIdempotency(t), note, handle).post()
			if want, inner, outer := <-states, <-states, <-states; inner != want || outer != want {
				t.Errorf("the state is %s inside and %s outside, want %s", inner, outer, want)
			}
		})
	}
}

func TestGinsChainDoesNotGoOnAfterAPanic(t *testing.T) {
	recoverOnly := gin.CustomRecoveryWithWriter(nil, func(c *gin.Context, _ any) { c.Status(http.StatusInternalServerError) })
	startGinChain(t, gin.New(), recoverOnly, ginIdempotency(t), func(*gin.Context) { panic("bug") }, func(*gin.Context) {
		t.Error("the last handler ran without the key")
	}).post().want(t, http.StatusInternalServerError)
}

func TestGinsRecoveryInsideAModeKeepsTheKey(t *testing.T) {
	c := startGinChain(t, gin.New(), ginIdempotency(t), gin.RecoveryWithWriter(nil), func(*gin.Context) { panic("bug") })
	c.post().want(t, http.StatusInternalServerError)
	c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
}

func TestGinsNotFoundIsReplayedAsSuch(t *testing.T) {
	router := gin.New()
	router.Use(ginIdempotency(t))
	c := newClient(t, serveHTTP(t, router))
	first := c.post().want(t, http.StatusNotFound)
	c.post().wantSame(t, "the replay", first, perRequest...)
}

func TestGinsExplicit200StandsAfterACancellation(t *testing.T) {
	a := &app{modes: []mode{idempotency()}}
	a.handle = func(c call) error {
		a.fixture.LoseLease(c.Context())
		return c.Status(http.StatusOK)
	}
	ginFramework.start(t, a).post().want(t, http.StatusOK)
}

func TestGinsCloseNotifyFiresOnceAWriteHasFailed(t *testing.T) {
	ctx, hangUp := context.WithCancel(t.Context())
	c := ginFramework.start(t, &app{modes: []mode{idempotency()}, handle: func(c call) error {
		hangUp()
		w, chunk := ginOf(c).Writer, make([]byte, 64<<10)
		for err := error(nil); err == nil; {
			_, err = w.Write(chunk) // this blocks when the socket is full, and fails when it is closed
		}
		<-w.CloseNotify()
		return nil
	}})
	_, _ = c.try(ctx, request{}) // which the handler cancels
	c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
}

func TestGinsEmptyWriteLeavesAnErrorToBeRendered(t *testing.T) {
	render := func(c *gin.Context) {
		c.Next()
		c.String(http.StatusPaymentRequired, c.Errors.Last().Error())
	}
	c := startGinChain(t, gin.New(), render, ginIdempotency(t), func(c *gin.Context) {
		c.String(http.StatusPaymentRequired, "")
		_ = c.Error(errors.New("declined"))
	})
	c.post().wantBody(t, "declined")
	if second := c.post(); second.isReplay() {
		t.Errorf("the second answer is %v", second)
	}
}

func TestGinsStreamIsNotCutByADeadline(t *testing.T) {
	const chunks = 200
	withDeadline := func(c *gin.Context) {
		ctx, cancel := context.WithTimeout(c.Request.Context(), time.Second)
		defer cancel()
		c.Request = c.Request.WithContext(ctx)
		c.Next()
	}
	startGinChain(t, gin.New(), withDeadline, ginIdempotency(t), func(c *gin.Context) {
		<-c.Request.Context().Done()
		c.Stream(func(w io.Writer) bool {
			_, _ = io.WriteString(w, "x")
			time.Sleep(time.Millisecond) // a signal to stop would come from another goroutine
			return c.Writer.Size() < chunks
		})
	}).post().wantBody(t, strings.Repeat("x", chunks))
}

// wantRoutedAgainOnce takes an app whose handler routes /old to /new, which answers 201 with the request's body.
func wantRoutedAgainOnce(t *testing.T, a *app, c *client, m mode) {
	t.Helper()
	r := c.withToken()
	r.path, r.body = "/old", "tea"
	c.send(r).want(t, http.StatusCreated).wantBody(t, `"tea"`)
	if second := c.send(r); m.kind == kindIdempotency || m.kind == kindWebhook {
		second.want(t, http.StatusCreated).wantBody(t, `"tea"`)
	} else {
		second.want(t, http.StatusConflict)
	}
	a.wantRuns(t, 2) // once on each route
}

func TestGinsHandleContextIsNoDuplicate(t *testing.T) {
	for name, rewrite := range map[string]func(*http.Request){
		"in place":  func(r *http.Request) { r.URL.Path = "/new" },
		"a new URL": func(r *http.Request) { r.URL = &url.URL{Path: "/new"} },
	} {
		t.Run(name, func(t *testing.T) {
			for _, modes := range [][]mode{{idempotency()}, {lock()}, {form()}, {webhook(call.User)}, {idempotency(), lock()}} {
				a := &app{modes: modes}
				a.handle = func(c call) error {
					body := c.Body()
					if g := ginOf(c); g.Request.URL.Path == "/old" {
						rewrite(g.Request)
						c.(ginCall).router.HandleContext(g)
						return nil
					}
					return c.JSON(http.StatusCreated, body)
				}
				wantRoutedAgainOnce(t, a, ginFramework.start(t, a), modes[0])
			}
		})
	}
}

func TestGinsHandleContextToARouteWithoutAMode(t *testing.T) {
	for name, tt := range map[string]struct {
		handle       gin.HandlerFunc
		first, retry int
	}{
		"a body that passes the mode by": {func(c *gin.Context) { c.String(http.StatusCreated, "tea") }, http.StatusCreated, http.StatusGone},
		"a status":                       {func(c *gin.Context) { c.Status(http.StatusAccepted) }, http.StatusAccepted, http.StatusAccepted},
		"a failure":                      {func(c *gin.Context) { c.String(http.StatusBadGateway, "down") }, http.StatusBadGateway, http.StatusBadGateway},
	} {
		t.Run(name, func(t *testing.T) {
			router := gin.New()
			router.POST("/new", tt.handle)
			c := startGinChain(t, router, ginIdempotency(t), func(c *gin.Context) {
				c.Request.URL.Path = "/new"
				router.HandleContext(c)
			})
			c.post().want(t, tt.first)
			if retry := c.post().want(t, tt.retry); retry.isReplay() != (tt.retry == http.StatusAccepted) {
				t.Errorf("the retry got %v", retry)
			}
		})
	}
}
