package latebind;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A contiguous tensor in memory of its own. A number is a tensor with no sizes. */
public final class Tensor {
  /** In the order of lbp_dtype. */
  public enum Type {
    BOOL(1), UINT8(1), INT8(1), INT16(2), INT32(4), INT64(8),
    FLOAT16(2), BFLOAT16(2), FLOAT32(4), FLOAT64(8), COMPLEX64(8), COMPLEX128(16);

    public final int bytes;

    Type(int bytes) {
      this.bytes = bytes;
    }
  }

  private static final int MAX_RANK = 16;

  final long[] layout; // the type, then the sizes
  final ByteBuffer bytes;

  Tensor(long[] layout) {
    this.layout = layout;
    long size = getType().bytes;
    for (long extent : getShape()) {
      if (extent < 0) throw new IllegalArgumentException("a size is negative");
      size = Math.multiplyExact(size, extent);
    }
    bytes = ByteBuffer.allocateDirect(Math.toIntExact(size));
  }

  /** Fill it through getData(). */
  public static Tensor zeros(Type type, long... shape) {
    if (shape.length > MAX_RANK) throw new IllegalArgumentException("a tensor has at most 16 dimensions");
    long[] layout = new long[1 + shape.length];
    layout[0] = type.ordinal();
    System.arraycopy(shape, 0, layout, 1, shape.length);
    return new Tensor(layout);
  }

  public static Tensor of(float[] elements, long... shape) {
    Tensor tensor = holding(elements.length, Type.FLOAT32, shape);
    tensor.getData().asFloatBuffer().put(elements);
    return tensor;
  }

  public static Tensor of(long[] elements, long... shape) {
    Tensor tensor = holding(elements.length, Type.INT64, shape);
    tensor.getData().asLongBuffer().put(elements);
    return tensor;
  }

  public Type getType() {
    return Type.values()[(int) layout[0]];
  }

  public long[] getShape() {
    return Arrays.copyOfRange(layout, 1, layout.length);
  }

  /** The elements themselves. It shows what a model has written to an input. */
  public ByteBuffer getData() {
    return bytes.duplicate().order(ByteOrder.nativeOrder());
  }

  public float[] toFloats() {
    float[] elements = new float[countOf(Type.FLOAT32)];
    getData().asFloatBuffer().get(elements);
    return elements;
  }

  public long[] toLongs() {
    long[] elements = new long[countOf(Type.INT64)];
    getData().asLongBuffer().get(elements);
    return elements;
  }

  private static Tensor holding(int count, Type type, long[] shape) {
    Tensor tensor = zeros(type, shape);
    if (tensor.countOf(type) == count) return tensor;
    throw new IllegalArgumentException(count + " elements do not fill the shape " + Arrays.toString(shape));
  }

  private int countOf(Type wanted) {
    if (getType() != wanted) throw new IllegalStateException("the tensor holds " + getType() + ", not " + wanted);
    return bytes.capacity() / wanted.bytes;
  }
}
