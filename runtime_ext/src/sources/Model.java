package latebind;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.CancellationException;
import java.util.concurrent.atomic.AtomicInteger;

/** A compiled model, with the state of one stream of calls. Any thread may use it. */
public final class Model implements AutoCloseable {
  static {
    System.loadLibrary("latebind_jni");
  }

  // As in lbp_status.
  private static final int OK = 0, BAD_PACKAGE = 1, BAD_INPUT = 2, OUT_OF_MEMORY = 4, CANCELLED = 5;

  private final long weights, context;
  private final AtomicInteger contexts; // that share the weights
  private int users = 1; // the running calls, and one for being open
  private boolean isOpen = true;

  private Model(long weights, long context, AtomicInteger contexts) {
    this.weights = weights;
    this.context = context;
    this.contexts = contexts;
    contexts.incrementAndGet();
  }

  /** Loads model.weights. With 0 threads, a call uses one for each processor. */
  public static Model load(String path, int threads) throws IOException {
    long[] made = new long[1];
    return loaded(loadFile(utf8(path), threads, made), made);
  }

  /** Loads a copy of the buffer's remaining bytes, such as those of a mapped Android asset. */
  public static Model load(ByteBuffer weights, int threads) throws IOException {
    ByteBuffer bytes = weights.slice();
    if (!bytes.isDirect()) bytes = ByteBuffer.allocateDirect(bytes.capacity()).put(bytes);
    long[] made = new long[1];
    return loaded(loadMemory(bytes, threads, made), made);
  }

  /** Runs the first method. */
  public Tensor[] run(Tensor... inputs) {
    return call(null, inputs);
  }

  /** Throws IllegalArgumentException if the inputs do not fit, and RuntimeException if the model fails. */
  public Tensor[] call(String method, Tensor... inputs) {
    long[][] layouts = new long[inputs.length][];
    ByteBuffer[] buffers = new ByteBuffer[inputs.length];
    for (int n = 0; n < inputs.length; ++n) {
      layouts[n] = inputs[n].layout;
      buffers[n] = inputs[n].bytes;
    }
    long[] made = new long[1];
    enter();
    try {
      check(callMethod(context, method == null ? null : utf8(method), layouts, buffers, made));
      Tensor[] results = new Tensor[resultCount(made[0])];
      for (int n = 0; n < results.length; ++n) {
        results[n] = new Tensor(resultLayout(made[0], n));
        copyResult(made[0], n, results[n].bytes);
      }
      return results;
    } finally {
      freeResults(made[0]);
      leave();
    }
  }

  /** Another model on the same weights, whose state starts as it was exported. Close it too. */
  public Model newContext() {
    long[] made = new long[1];
    enter();
    try {
      check(makeContext(weights, made));
      return new Model(weights, made[0], contexts);
    } finally {
      leave();
    }
  }

  /** Puts the state back as it was exported. */
  public void reset() {
    enter();
    resetContext(context);
    leave();
  }

  /** Makes the running calls throw CancellationException at the next step of a loop. */
  public void cancel() {
    enter();
    cancelCalls(context);
    leave();
  }

  /** The memory is freed once the running calls have ended. */
  @Override
  public synchronized void close() {
    if (!isOpen) return;
    isOpen = false;
    leave();
  }

  private synchronized void enter() {
    if (!isOpen) throw new IllegalStateException("the model is closed");
    ++users;
  }

  private synchronized void leave() {
    if (--users > 0) return;
    freeContext(context);
    if (contexts.decrementAndGet() == 0) freePackage(weights);
  }

  private static Model loaded(int status, long[] made) throws IOException {
    if (status == BAD_PACKAGE) throw new IOException(message());
    check(status);
    return new Model(made[0], ownContext(made[0]), new AtomicInteger());
  }

  private static void check(int status) {
    if (status == BAD_INPUT) throw new IllegalArgumentException(message());
    if (status == OUT_OF_MEMORY) throw new OutOfMemoryError(message());
    if (status == CANCELLED) throw new CancellationException(message());
    if (status != OK) throw new RuntimeException(message());
  }

  private static String message() {
    return new String(lastError(), StandardCharsets.UTF_8);
  }

  private static byte[] utf8(String text) {
    if (text.indexOf(0) >= 0) throw new IllegalArgumentException("a name cannot hold a null character");
    return text.getBytes(StandardCharsets.UTF_8);
  }

  private static native int loadFile(byte[] path, int threads, long[] made);
  private static native int loadMemory(ByteBuffer bytes, int threads, long[] made);
  private static native long ownContext(long weights);
  private static native int makeContext(long weights, long[] made);
  private static native int callMethod(long context, byte[] name, long[][] layouts, ByteBuffer[] buffers, long[] made);
  private static native int resultCount(long results);
  private static native long[] resultLayout(long results, int index);
  private static native void copyResult(long results, int index, ByteBuffer buffer);
  private static native byte[] lastError();
  private static native void resetContext(long context);
  private static native void cancelCalls(long context);
  private static native void freeResults(long results);
  private static native void freeContext(long context);
  private static native void freePackage(long weights);
}
