package examples_test

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/remote"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

var screenshot = flag.String("screenshot", "", "write a picture of the page after the ten clicks to this PNG file")

// startShop runs the binary, and returns a handler that passes requests on to it.
func startShop(t *testing.T, binary string) http.Handler {
	cmd := command(t, binary, "DEDUP_URL=memory://")
	cmd.Args = append(cmd.Args, "-port=0", "-window=60s")
	output, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		const raceExit = 66
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() == raceExit { // otherwise the test's context has killed it
			t.Error("the shop has a data race")
		}
	})
	var address string
	must(t, storetest.ErrOf(fmt.Fscanf(output, "Open %s\n", &address)))
	target, err := url.Parse(address)
	must(t, err)
	return httputil.NewSingleHostReverseProxy(target)
}

// A visit is one tab on a shop of its own.
type visit struct {
	*testing.T
	tab context.Context

	mu       sync.Mutex
	posts    int
	aborted  int
	holdNext bool // keeps the next POST from its answer until the browser gives it up
}

func newVisit(t *testing.T, binary, browser string) *visit {
	v, shop := &visit{T: t}, startShop(t, binary)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost {
			shop.ServeHTTP(w, r)
			return
		}
		v.mu.Lock()
		hold := v.holdNext
		v.posts, v.holdNext = v.posts+1, false
		v.mu.Unlock()
		if !hold {
			shop.ServeHTTP(w, r)
			return
		}
		// A hang-up must not stop the request on its way to the shop, and counts only once the shop has answered.
		shop.ServeHTTP(httptest.NewRecorder(), r.WithContext(t.Context()))
		select {
		case <-r.Context().Done():
			v.mu.Lock()
			defer v.mu.Unlock()
			v.aborted++
		case <-t.Context().Done():
		}
	}))
	t.Cleanup(server.Close)

	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = remote.NewAllocator(ctx, browser)
	t.Cleanup(cancel)
	v.tab, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	v.do(chromedp.EmulateViewport(1120, 740), chromedp.Navigate(server.URL))
	return v
}

func (v *visit) do(steps ...chromedp.Action[chromedp.Void]) {
	v.Helper()
	must(v, chromedp.Do(v.tab, steps...))
}

// until waits for a script to yield a text that starts with want. Pages come and go meanwhile.
func (v *visit) until(script, want string) {
	v.Helper()
	testserver.Eventually(v, script, func() error {
		got, err := chromedp.Run(v.tab, chromedp.Evaluate[string](`document.readyState === "complete" ? String(`+script+`) : "loading"`))
		if err == nil && !strings.HasPrefix(got+"$", want) {
			err = fmt.Errorf("it is %q, not %q", got, want)
		}
		return err
	})
}

func (v *visit) untilSeen(posts, aborted int) {
	v.Helper()
	testserver.Eventually(v, "the browser's requests", func() error {
		v.mu.Lock()
		defer v.mu.Unlock()
		if v.posts != posts || v.aborted != aborted {
			return fmt.Errorf("%d were sent and %d aborted, not %d and %d", v.posts, v.aborted, posts, aborted)
		}
		return nil
	})
}

// clicker returns a function that presses the mouse over an element, also while the page is being left.
func (v *visit) clicker(selector string) (click func(count int)) {
	v.Helper()
	at, err := chromedp.Run(v.tab, chromedp.Evaluate[struct{ X, Y float64 }](
		fmt.Sprintf(`(({x, y}) => ({X: x + 10, Y: y + 10}))(document.querySelector(%q).getBoundingClientRect())`, selector)))
	must(v, err)
	return func(count int) { v.do(chromedp.MouseClickXY(at.X, at.Y, chromedp.ClickCount(count))) }
}

// capture writes a picture of the page, unless file is empty.
func (v *visit) capture(file string) {
	if file != "" {
		picture, err := chromedp.Run(v.tab, chromedp.CaptureScreenshot())
		must(v, err)
		must(v, os.WriteFile(file, picture, 0o644))
	}
}

func (v *visit) untilOrders(mode string, want int) {
	v.Helper()
	v.until(fmt.Sprintf(`document.querySelector("#%s .count").value`, mode), fmt.Sprint(want, "$"))
}

func TestDoubleClickRefreshAndBack(t *testing.T) {
	shop := build(t, "shop")
	// Without that cache, Back depends on the page's Cache-Control.
	for name, flags := range map[string][]string{"default": nil, "no back-forward cache": {"--disable-back-forward-cache"}} {
		t.Run(name, func(t *testing.T) {
			browser := testserver.StartChromium(t, flags...)
			for mode, want := range map[string]struct {
				titles [3]string
				orders int
			}{
				"none":  {[3]string{"Order #2 ", "Order #3 ", "Order #4 "}, 4},
				"token": {[3]string{"Token already used", "Token already used", "Token already used"}, 1},
				"lock":  {[3]string{"Duplicate request", "Duplicate request", "Duplicate request"}, 1},
				"key":   {[3]string{"Order #1 ", "Order #1 ", "Order #1 "}, 1},
			} {
				t.Run(mode, func(t *testing.T) {
					v, pay := newVisit(t, shop, browser), "#"+mode+" .pay"
					v.mu.Lock()
					v.holdNext = true
					v.mu.Unlock()
					click := v.clicker(pay)
					click(1)
					v.untilSeen(1, 0)
					click(2)
					v.untilSeen(2, 1)
					v.until("document.title", want.titles[0])

					v.do(chromedp.Reload())
					v.untilSeen(3, 1)
					v.until("document.title", want.titles[1])

					v.clicker("button")(1) // history.back()
					v.until("document.title", "Checkout")
					v.clicker(pay)(1)
					v.untilSeen(4, 1)
					v.until("document.title", want.titles[2])

					v.clicker("a")(1)
					v.untilOrders(mode, want.orders)
				})
			}
		})
	}
}

func TestTenClicks(t *testing.T) {
	v := newVisit(t, build(t, "shop"), testserver.StartChromium(t))
	for _, c := range []struct {
		mode, answers string
		orders        int
	}{
		{"none", strings.Repeat("200", 10), 10},
		{"token", "200" + strings.Repeat("409", 9), 1},
		{"lock", "200" + strings.Repeat("409", 9), 1},
		{"key", "200" + strings.Repeat("replay", 9), 1},
	} {
		v.clicker("#" + c.mode + " .ten")(1)
		v.until(`[...document.querySelectorAll("#`+c.mode+` .answers li")].map(li => li.textContent).sort().join("")`, c.answers)
		v.untilOrders(c.mode, c.orders)
	}
	v.until(`document.querySelectorAll("#orders li").length`, "13$")
	v.capture(*screenshot)

	// These are here, since a browser takes seconds to start.
	v.crossOrigin()
	v.refusalPages()
}
