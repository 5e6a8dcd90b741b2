package dispatch

// senderFrame makes a goroutine's stack 16 KiB, which is enough for a call of go-redis, and is the
// largest size that the runtime keeps in each processor's cache.
const senderFrame = 12 << 10

// growStack gives a new goroutine the stack that a store's client will need.
//
// A stack starts small, and the runtime doubles it whenever it is full, adjusting each frame on it. Deep inside
// a client that takes a tenth of the CPU time of a lone call to Redis. Here there are hardly any frames to adjust.
//
// A sender that waited for the next batch would keep its stack. But an idle Queue must have no goroutine, or a
// test that does not close its Guard would deadlock under testing/synctest.
func growStack() { reserveFrame(false) }

// reserveFrame makes the runtime grow the stack, which happens on entry to a function with a large frame.
// use is always false. It keeps the compiler from dropping the array, and spares the time to clear it.
//
//go:noinline
func reserveFrame(use bool) {
	if use {
		var frame [senderFrame]byte
		keep(frame[:])
	}
}

//go:noinline
func keep([]byte) {}
